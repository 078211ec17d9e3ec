"""Registers every task, ours and users' alike."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from relpos_jax import options
from relpos_jax.data.ends import NEWLINE
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import RelposError
from relpos_jax.schemes.registry import module_to_import

Pair = tuple[str | bytes, str | bytes]
Draw = Callable[[np.random.Generator, int], Pair | Sequence[Pair]]
D = TypeVar("D", bound=Draw)

BYTES = Tokenizer.vocab_size


@dataclasses.dataclass(frozen=True)
class Recipe:
    """Holds a task's function, and the arguments that `register_task` was given."""

    draw: Draw
    size: int | None
    in_training: Draw | None
    shows_answers: bool
    in_haystack: bool
    vocab_size: int

    @property
    def origin(self) -> tuple[str | None, str]:
        return module_to_import(self.draw), getattr(self.draw, "__qualname__", type(self.draw).__name__)

    @property
    def version(self) -> str | None:
        """Our tasks declare one, since their draws never change. Any other is known by the problems that it draws."""
        return None if module_to_import(self.draw) else "version 1"


TASKS: dict[str, Recipe] = {}


def register_task(
    name: str,
    *,
    size: int | None = None,
    in_training: Draw | None = None,
    shows_answers: bool = True,
    in_haystack: bool = False,
    vocab_size: int = BYTES,
) -> Callable[[D], D]:
    """Returns a decorator that makes `draw(rng, size)` known as `data.source = "task:<name>"`.

    The function returns a prompt and its answer, or a list of such pairs, which follow one another in one problem.
    Each is text or bytes. Only answers are scored, and the last one includes the newline that ends the problem.
    It must take all its randomness from `rng`.

    Args:
        size: The default of `data.task_length`.
        in_training: Draws a training problem, given `rng` and `data.task_length`. By default the function
            itself does, at a size drawn evenly from 1 up to that.
        shows_answers: False leaves the answers out of what the model reads. Each is then one byte.
        in_haystack: Hide the first pair's prompt in a passage of `data.haystack`, and put the other pairs after
            that. `size` is then the number of tokens in all, and any tokenizer will do.
        vocab_size: Every byte of a problem is below this, so `model.vocab_size` may be as small.
    """
    name = options.convert(name, str, "The name in @register_task(name)")
    size = options.convert(size, options.Count | None, "size")
    shows_answers = options.convert(shows_answers, bool, "shows_answers")
    in_haystack = options.convert(in_haystack, bool, "in_haystack")
    if in_haystack and not shows_answers:
        raise RelposError("in_haystack needs shows_answers=True.")
    vocab_size = options.convert(vocab_size, options.Count, "vocab_size")
    if not NEWLINE < vocab_size <= BYTES:
        raise RelposError(f"vocab_size must be from {NEWLINE + 1}, for the newline, to {BYTES}.")
    if in_haystack and vocab_size != BYTES:
        raise RelposError("in_haystack takes its vocabulary from data.tokenizer, so it has no vocab_size.")

    def register(draw: D) -> D:
        if not callable(draw) or not (in_training is None or callable(in_training)):
            raise RelposError(f"The task {name!r}, and its in_training, must be functions of (rng, size).")
        recipe = Recipe(draw, size, in_training, shows_answers, in_haystack, vocab_size)
        # A user's task takes the place of ours. The same function may register again, as when a notebook cell is rerun.
        taken = TASKS.get(name, recipe)
        if module_to_import(taken.draw) and taken.origin != recipe.origin:
            raise RelposError(f"There is already a task named {name!r}. Choose another name.")
        TASKS[name] = recipe
        return draw

    return register


def stops_of(name: str | None) -> tuple[int] | None:
    """Returns the newline that ends a written task's problems, or None where `data.eos` decides."""
    return (NEWLINE,) if name and not is_in_haystack(name) else None


def is_in_haystack(name: str | None) -> bool:
    return name in TASKS and TASKS[name].in_haystack
