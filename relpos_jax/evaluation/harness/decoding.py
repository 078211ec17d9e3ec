"""What a request for generation asks for, and where its text ends, as in the harness's transformers backend."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from relpos_jax.errors import RelposError, needs_extra
from relpos_jax.model.sampling import Sampling

with needs_extra("harness", "lm-evaluation-harness"):
    from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text

_DEFAULTS_OF_TRANSFORMERS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "repetition_penalty": 1.0}

# The other options that change a text, each with the value at which it does nothing. The first act only in sampling.
_OF_SAMPLING = {"typical_p": 1, "min_p": 0, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}
_NOT_BUILT = _OF_SAMPLING | {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty")),
    "encoder_repetition_penalty": 1,
    "penalty_alpha": 0,
}
_ONLY_FOR_BEAMS = ("length_penalty", "early_stopping")


class Decoding(NamedTuple):
    steps: int
    until: tuple[str, ...]
    sampling: Sampling

    @classmethod
    def of(cls, asked: dict[str, Any], of_the_model: Mapping[str, Any], eos: str | None) -> "Decoding":
        """Lays what a task has `asked` for over the model's generation_config.json, and refuses what is not built."""
        own = dict(normalize_gen_kwargs(asked))
        steps, is_sampled = own.pop("max_gen_toks"), own.pop("do_sample")
        until = tuple(filter(None, handle_stop_sequences(own.pop("until"), eos)))
        known = _DEFAULTS_OF_TRANSFORMERS.keys() | _NOT_BUILT.keys()
        given = {name: value for name, value in of_the_model.items() if name in known and value is not None} | own
        chosen = {name: given.pop(name, default) for name, default in _DEFAULTS_OF_TRANSFORMERS.items()}
        for name, value in given.items():
            is_idle = name in _ONLY_FOR_BEAMS or (name in _OF_SAMPLING and not is_sampled)
            if not is_idle and value not in (None, [], _NOT_BUILT.get(name)):
                source = "The task" if name in own else "The model's generation_config.json"
                raise RelposError(f"{source} asks for {name} = {value!r:.60} in generation, which is not built.")
        chosen |= {"top_k": chosen["top_k"] or None} | ({} if is_sampled else {"temperature": None})
        return cls(steps, until, Sampling.of(**{name: value for name, value in chosen.items() if value is not None}))


class Ending:
    """Finds where generation ends. The harness's own criterion needs PyTorch, so its rule is repeated here."""

    def __init__(self, tokenizer: Any, stop_tokens: Sequence[int], until: Sequence[str]) -> None:
        self._tokenizer, self._stop_tokens = tokenizer, stop_tokens
        self._looks_back = {each: len(tokenizer.encode(each, add_special_tokens=False)) + 2 for each in until}
        self._decode = functools.cache(lambda tokens: tokenizer.decode(list(tokens)))

    def has_come(self, tokens: np.ndarray) -> bool:
        """Returns whether the last of these new tokens ends the text. A stop string may be a special token."""
        recent = ((each, self._decode(tuple(tokens[-n:].tolist()))) for each, n in self._looks_back.items())
        return tokens[-1] in self._stop_tokens or any(each in text for each, text in recent)

    def text(self, tokens: np.ndarray) -> str:
        end = next((n for n in range(1, len(tokens)) if self.has_come(tokens[:n])), len(tokens))
        text = self._tokenizer.decode(tokens[:end].tolist(), skip_special_tokens=True)
        return postprocess_generated_text(text, list(self._looks_back), None)
