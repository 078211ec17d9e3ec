"""How a run's documents start and end."""

from collections.abc import Sequence
from typing import NamedTuple

NEWLINE = ord("\n")


class Ends(NamedTuple):
    """The tokens around a run's documents. Training, scoring, generation, the harness and export all go by this.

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
        """The token that training predicts after each document, if there is one."""
        return next(iter(self.stops), None)

    def prompt(self, ids: Sequence[int]) -> list[int]:
        """What the model reads for a text with these tokens. An empty text always gets `start`."""
        return [self.start, *ids] if self.starts_prompts or not ids else list(ids)
