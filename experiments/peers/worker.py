"""A process that times one library. It reads a JSON call on each line, and answers with a rate a second."""

import contextlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any

SMOL, PYTHIA = "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"

Speed = Callable[[], float]  # Times something that is ready to run, and gives its rate.


def seconds(call: Callable[[], Any], at_least: float = 0.3) -> float:
    """The mean over as many calls as fill `at_least` seconds."""
    start, count = time.perf_counter(), 0
    while count == 0 or time.perf_counter() - start < at_least:
        call()
        count += 1
    return (time.perf_counter() - start) / count


def serve(functions: dict[str, Any]) -> None:
    for line in sys.stdin:
        name, *arguments = json.loads(line)
        with contextlib.redirect_stdout(sys.stderr):
            result = functions[name](*arguments)
        print(json.dumps(result), flush=True)
