"""Says how a run's documents start and end, and cuts tokens into documents."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeVar

import numpy as np

NEWLINE = ord("\n")

T = TypeVar("T")


class Ends(NamedTuple):
    """Names the tokens around a run's documents. Training, scoring, generation, the harness and export go by this.

    Attributes:
        start: The token from which a document's first token is predicted.
        stops: Training predicts the first of these after each document, and generation stops at any of them.
        starts_prompts: Whether a prompt begins with `start`. It does for every model that was trained here. A
            pretrained model as it came gets one only if its own tokenizer adds it.
    """

    start: int = NEWLINE
    stops: tuple[int, ...] = ()
    starts_prompts: bool = True

    @property
    def end(self) -> int | None:
        """Gives the token that training predicts after each document, if there is one."""
        return next(iter(self.stops), None)


class Marks(NamedTuple):
    """Names the tokens by which a source shows where its documents start and end. A run's `Ends` take their place.

    Attributes:
        separators: These stand between documents, wherever they are.
        edges: These are dropped from the start and the end of a document. One that is within a document too marks
            the turns of a chat, and so stays there and after the last turn.
    """

    separators: frozenset[int] = frozenset()
    edges: frozenset[int] = frozenset()

    def also_cutting_at(self, ids: Iterable[int]) -> "Marks":
        return self._replace(separators=self.separators | set(ids))

    def cut(self, parts: Iterable[tuple[T, np.ndarray]]) -> Iterator[tuple[bool, T, slice]]:
        """Finds the documents in consecutive parts, each of which comes with its tokens.

        It yields the stretches that they are made of: whether one opens a document, its part, and its place in that.
        """
        is_open, marks = False, self.separators | self.edges
        held: list[tuple[int, T, slice]] = []  # These edges are within the document if more of it follows.
        within: set[int] = set()

        def last_turns_end() -> list[tuple[bool, T, slice]]:
            return [(False, part, place) for token, part, place in held[:1] if token in within]

        for part, ids in parts:
            is_a_mark, after = np.zeros(len(ids), bool), 0
            for each in marks:
                is_a_mark |= ids == each
            for at in [*np.flatnonzero(is_a_mark).tolist(), len(ids)]:
                if at > after:
                    yield from ((False, *each[1:]) for each in held)
                    yield not is_open, part, slice(after, at)
                    within.update(token for token, *_ in held)
                    is_open, held = True, []
                if at < len(ids) and int(ids[at]) in self.separators:
                    yield from last_turns_end()
                    is_open, held, within = False, [], set()
                elif at < len(ids) and is_open:
                    held.append((int(ids[at]), part, slice(at, at + 1)))
                after = at + 1
        yield from last_turns_end()
