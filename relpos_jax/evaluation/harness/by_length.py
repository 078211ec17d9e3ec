"""The tasks that make their prompts to a length: RULER and BABILong. Each takes that length in its own way."""

import importlib
import random
from collections.abc import Callable
from typing import Any

import numpy as np

from relpos_jax.errors import RelposError

_KEY = "max_seq_lengths"
_RULERS_DEFAULT = [4096]


def prepare(config: dict[str, Any], length: int | None, tokenizer: str) -> None:
    """Gives a task's config the folder of the `tokenizer`, and any `length`. With none, the task keeps its own."""
    metadata = config["metadata"]
    metadata.setdefault("tokenizer", tokenizer)
    source = getattr(config.get("custom_dataset"), "__module__", "")
    if length and source.startswith("lm_eval.tasks.babilong."):
        if length % 1024:
            raise RelposError(f"BABILong's lengths are multiples of 1,024, and eval.harness.lengths has {length:,}.")
        metadata[_KEY] = f"{length // 1024}k"
    elif length:
        metadata[_KEY] = [length]
    if source.startswith("lm_eval.tasks.ruler.") and (fits := _FITS.get(source.rpartition(".")[2])):
        # These generators try for ever if their shortest prompt is too long, so each is first asked for that one.
        module = importlib.import_module(source)
        for each in metadata.get(_KEY, _RULERS_DEFAULT):
            states = random.getstate(), np.random.get_state()
            if not fits(module, module.get_tokenizer(metadata["tokenizer"]), each):
                raise RelposError(
                    f"{config['task']} cannot make a prompt of {each:,} tokens with this tokenizer. "
                    "It needs a greater length, or a tokenizer with longer tokens."
                )
            random.setstate(states[0])
            np.random.set_state(states[1])


def lengths_of(task: Any) -> list[int]:
    """Returns the lengths to which a loaded task has made its prompts. Most tasks have none."""
    given = (task.config.metadata or {}).get(_KEY, _RULERS_DEFAULT)
    if isinstance(given, str):
        return [int(given[:-1]) * 1024] if given[:-1].isdecimal() and given != "0k" else []
    return list(given) if all(map(str.isdecimal, task.higher_is_better() or "-")) else []


def average_at(group: Any, length: int) -> None:
    """Makes a group average its tasks' scores at `length`. RULER names a metric by its length, and lists only 4,096."""
    for each in group.aggregate_metric_list or ():
        if str(each.metric).isdecimal():
            each.metric = str(length)


def _variable_tracking_fits(module: Any, tokenizer: Any, length: int) -> bool:
    """Repeats the generator's first draws: an example in 500 tokens, and then the least noise after that."""

    def tokens(noises: int, is_an_example: bool) -> int:
        text, answer = module.generate_input_output(noises, 1, 4, is_icl=is_an_example)
        return len(tokenizer(f"{text} {answer}").input_ids) + module.CONFIG["variable_tracking"]["tokens_to_generate"]

    states = random.getstate(), np.random.get_state()
    if tokens(5, True) > 500:
        return False
    random.setstate(states[0])
    np.random.set_state(states[1])
    (example,) = module.sys_vartrack_w_noise_random(tokenizer, num_samples=1, max_seq_length=500, incremental=5)
    shown = len(tokenizer(f"{example['input']} {' '.join(example['outputs'])}\n\n").input_ids)
    return shown + tokens(10, False) <= length


def _common_words_fits(module: Any, tokenizer: Any, length: int) -> bool:
    """Also puts the module's own generator back as its import left it, so that an earlier load changes no prompt."""
    example, text, answer = module.generate_input_output(10, length)
    module.RNG.seed(42)
    module.RNG.shuffle(list(module.WORDS))
    whole = f"{example}\n{text} " + " ".join(f"{i}. {word}" for i, word in enumerate(answer, 1))
    return len(tokenizer(whole).input_ids) + module.CONFIG["tokens_to_generate"] <= length


def _frequent_words_fits(module: Any, tokenizer: Any, length: int) -> bool:
    """The generator has a word for each 50 tokens, and its answers are the second to the fourth."""
    return length >= 4 * 50 and len(tokenizer(module.TEMPLATE).input_ids) < length


_FITS: dict[str, Callable[[Any, Any, int], bool]] = {
    "vt_utils": _variable_tracking_fits,
    "cwe_utils": _common_words_fits,
    "fwe_utils": _frequent_words_fits,
}
