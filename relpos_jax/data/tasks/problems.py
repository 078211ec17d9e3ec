"""Turns problems into tokens, and rows of them into a batch."""

from typing import NamedTuple, Self

import numpy as np

from relpos_jax.data.batch import Batch
from relpos_jax.data.ends import NEWLINE
from relpos_jax.data.split import digest_of
from relpos_jax.errors import RelposError


class Problem(NamedTuple):
    """Holds what a model reads, what it should say after each token, and which of those are answers."""

    inputs: np.ndarray
    targets: np.ndarray
    scored: np.ndarray

    @classmethod
    def of_tokens(cls, tokens: np.ndarray, scored: np.ndarray, start_token: int) -> Self:
        return cls(np.concatenate([[start_token], tokens[:-1]], dtype=np.int32), tokens, scored)

    @property
    def length(self) -> int:
        return len(self.inputs)

    @property
    def digest(self) -> int:
        return digest_of(np.concatenate([self.inputs, self.targets], dtype="<i4"))

    @property
    def split(self) -> str:
        """An eighth of all problems are kept for test, and an eighth for validation."""
        return {0: "test", 1: "validation"}.get(self.digest % 8, "train")


class Exchange(NamedTuple):
    prompt: bytes
    answer: bytes


def as_bytes(drawn: object) -> list[Exchange]:
    """Checks what a task's function returned, and gives it as pairs of bytes."""
    given = [drawn] if _is_pair(drawn) else drawn
    if not (isinstance(given, tuple | list) and all(map(_is_pair, given))):
        raise RelposError(f"It must return two strings, (prompt, answer), or a list of such pairs, not {drawn!r:.80}.")
    pairs = [Exchange._make(each.encode() if isinstance(each, str) else each for each in pair) for pair in given]
    if not any(answer for _, answer in pairs):
        raise RelposError("It gave a problem with no answer.")
    return pairs


def join(pairs: list[Exchange]) -> tuple[bytes, np.ndarray]:
    """Returns the pairs as one text, and which of its bytes are answers."""
    marks = b"".join(b"\0" * len(prompt) + b"\1" * len(answer) for prompt, answer in pairs)
    return b"".join(prompt + answer for prompt, answer in pairs), np.frombuffer(marks, bool)


def ended(pairs: list[Exchange]) -> list[Exchange]:
    """Where an answer comes last, it includes the newline that ends the problem, so that a model must stop there."""
    text, is_answer = join(pairs)
    return [*pairs, Exchange(b"", b"\n")] if is_answer[-1] and not text.endswith(b"\n") else pairs


def from_text(drawn: object, shows_answers: bool, scores_end: bool) -> Problem:
    """Returns a problem in bytes, between two newlines. `scores_end` changes neither its tokens nor its split."""
    pairs = as_bytes(drawn)
    if not shows_answers:
        return _without_answers(pairs)
    text, is_answer = join(ended(pairs) if scores_end else pairs)
    if not text.endswith(b"\n"):
        text, is_answer = text + b"\n", np.append(is_answer, False)
    return Problem.of_tokens(np.frombuffer(text, np.uint8), is_answer, NEWLINE)


def _without_answers(pairs: list[Exchange]) -> Problem:
    """Each answer is the target at the last byte of its prompt."""
    if any(len(answer) > 1 or not prompt for prompt, answer in pairs):
        raise RelposError("With shows_answers=False, no prompt may be empty, and no answer longer than one byte.")
    text = np.frombuffer(b"".join(prompt for prompt, _ in pairs) + b"\n", np.uint8)
    problem = Problem.of_tokens(text.copy(), np.zeros(len(text), bool), NEWLINE)
    ends = np.cumsum([len(prompt) for prompt, _ in pairs])[[bool(answer) for _, answer in pairs]]
    problem.targets[ends], problem.scored[ends] = list(b"".join(answer for _, answer in pairs)), True
    return problem


def _is_pair(x: object) -> bool:
    return isinstance(x, tuple | list) and len(x) == 2 and all(isinstance(each, str | bytes) for each in x)


def to_batch(rows: list[list[Problem]], length: int, start_token: int) -> Batch:
    """Each problem is a document that opens with `start_token`, and so is each token of padding."""
    shape = (len(rows), length)
    inputs, targets = np.full(shape, start_token, np.int32), np.full(shape, start_token, np.int32)
    opens, scored = np.ones(shape, bool), np.zeros(shape, bool)
    for row, problems in enumerate(rows):
        start = 0
        for problem in problems:
            place = slice(start, start + problem.length)
            inputs[row, place], targets[row, place], scored[row, place] = problem
            inputs[row, start] = start_token
            opens[row, start + 1 : place.stop] = False
            start = place.stop
    return Batch(inputs, targets, np.cumsum(opens, axis=1, dtype=np.int32), scored)
