"""Reads a checkpoint's options and tensors by name, and refuses whatever is left over."""

import fnmatch
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from relpos_jax import options
from relpos_jax.errors import RelposError, needs_extra

# Each item is our name for a weight, as in "layer_0/query/kernel", and its values.
Weights = Iterator[tuple[str, np.ndarray]]

# These options say how a model was stored, trained or sampled from, and not what it computes.
_NO_EFFECT = """
    _* *_version unsloth_* transformers.js_config architectures model_type name_or_path tokenizer_class
    dtype torch_dtype *_token_id *drop* initializer_range gradient_checkpointing pretraining_tp use_cache
    id2label label2id num_labels problem_type finetuning_task summary_* task_specific_params is_decoder
    output_* return_dict* chunk_size_feed_forward torchscript use_bfloat16 tf_legacy_loss attn_implementation
    max_length min_length do_sample early_stopping num_beams num_beam_groups diversity_penalty temperature
    top_k top_p typical_p repetition_penalty length_penalty *no_repeat_ngram_size *suppress_tokens
    bad_words_ids num_return_sequences remove_invalid_values prefix cache_implementation
"""


class Options:
    """Reads config.json. A family gives the defaults, which are those of its class in transformers."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._unread = set(values)
        self.ignore(*_NO_EFFECT.split())

    def get(self, names: str, hint: options.Hint, default: Any) -> Any:
        """Returns the value under the first of these spellings, separated by spaces, that is there."""
        self._unread -= set(names.split())
        for name in names.split():
            if name in self._values:
                return options.convert(self._values[name], hint, name)
        return default

    def count(self, names: str, default: int) -> int:
        return self.get(names, options.Count, default)

    def matching(self, pattern: str) -> dict[str, Any]:
        """Returns the options whose names match, unless they are off."""
        return {name: self._values[name] for name in fnmatch.filter(self._values, pattern) if self._values[name]}

    def ignore(self, *patterns: str) -> None:
        self._unread = set(_matching_none(self._unread, patterns))

    def check_all_read(self) -> None:
        """Refuses any option that was not read, unless it is off, null or empty."""
        if asked := [f"{name} = {self._values[name]!r:.60}" for name in sorted(self._unread) if self._values[name]]:
            raise RelposError(
                f"These options are unknown or not built, so the model might be wrong: {', '.join(asked)}. "
                "If one has no effect, delete it from config.json in a copy of the model."
            )


class Tensors:
    """Reads the tensors of some safetensors files, in their own types. Their names may start with `prefix` or not."""

    def __init__(self, paths: Iterable[Path], prefix: str) -> None:
        self._unread: dict[str, tuple[Path, str]] = {}
        for path in paths:
            with _opened(path) as file:
                for name in file.keys():  # noqa: SIM118
                    if self._unread.setdefault(name.removeprefix(prefix), (path, name)) != (path, name):
                        raise RelposError(f"The tensor {name} is there twice.")

    def __contains__(self, name: str) -> bool:
        return name in self._unread

    def take(self, name: str) -> np.ndarray:
        """Opens the file anew, since the pages of one that stays mapped count as the process's memory."""
        if name not in self._unread:
            raise RelposError(f"The tensor {name} is missing.")
        path, stored_name = self._unread.pop(name)
        with _opened(path) as file:
            if (dtype := file.get_slice(stored_name).get_dtype()) not in ("F64", "F32", "F16", "BF16"):
                raise RelposError(f"The tensor {name} is {dtype}. Quantised weights are not read.")
            return file.get_tensor(stored_name)

    def ignore(self, *patterns: str) -> None:
        self._unread = {name: self._unread[name] for name in _matching_none(self._unread, patterns)}

    def check_all_read(self) -> None:
        if left := sorted(self._unread):
            raise RelposError(
                f"{len(left)} tensors are left over, which the model has no place for: {', '.join(left[:5])}."
            )


def _opened(path: Path) -> Any:
    with needs_extra("pretrained", "Loading a pretrained model"):
        import safetensors
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise RelposError(f"{path} is damaged, or was not fully downloaded: {error}") from None


def _matching_none(names: Iterable[str], patterns: Iterable[str]) -> Iterator[str]:
    return (name for name in names if not any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns))
