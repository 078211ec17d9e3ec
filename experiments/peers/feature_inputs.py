"""What both sides of features.py share: their inputs, and how a call is timed."""

import functools
import itertools
import os
import tempfile
import time
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from worker import serve

Call = Callable[[], object]


def place_of(model: str) -> str:
    """The peer writes the hybrid, with random weights, before we read it."""
    return f"{os.environ['SCRATCH']}/hybrid" if model == "hybrid" else model


def new_folder() -> str:
    return f"{tempfile.mkdtemp(dir=os.environ['SCRATCH'])}/new"


def new_prompts(text: str) -> Iterator[str]:
    """Gives prompts of 20 to 800 characters. No length comes twice."""
    return (text[9000 + 1000 * n :][: 20 + n * 97 % 781] for n in itertools.count())


def requests(text: str, count: int) -> list[Any]:
    asked = {"until": [".", "\n\n"], "max_gen_toks": 64}
    return [types.SimpleNamespace(args=(each, asked)) for each in itertools.islice(new_prompts(text), count)]


def random_tokens(rows: int, length: int) -> np.ndarray:
    return np.random.default_rng(0).integers(10, 8000, (rows, length))


def serve_features(functions: dict[str, Any]) -> None:
    @functools.cache
    def prepared(books: str, name: str, *arguments: object) -> Call:
        return functions[name](" ".join(min(Path(books).iterdir()).read_text().split()), *arguments)

    def once(*case: Any) -> float:
        call = prepared(*case)
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    serve({"once": once})
