"""The jobs that both sides time through their public interfaces, on the same inputs."""

import itertools
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from worker import PYTHIA, SMOL

DISTIL = "distilbert/distilgpt2"

# The model, the rows, the prompt's tokens and the new ones.
GENERATIONS = {
    "distilgpt2": (DISTIL, 1, 256, 32),
    "batch": (SMOL, 8, 64, 32),
    "long prompt": (PYTHIA, 1, 1500, 64),
}

_LENGTHS = itertools.count(7, 23)


def english() -> str:
    """Returns prose that every machine with Python has: the topics of its own help."""
    return " ".join((Path(sysconfig.get_path("stdlib")) / "pydoc_data" / "topics.py").read_text("utf-8").split())


def new_prompts(count: int) -> Iterator[str]:
    """Gives prompts of up to 800 characters. Each has a length that no earlier one had."""
    text = english()
    return (text[5000 : 5000 + 20 + length % 781] for length in itertools.islice(_LENGTHS, count))
