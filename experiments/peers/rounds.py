"""Times workers in turn, and puts their speeds into words."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

Worker = Callable[..., Any]


@contextlib.contextmanager
def worker(python: str, script: str, **variables: str) -> Iterator[Worker]:
    """Each library gets a process of its own, so that their thread pools and settings never meet."""
    command, env = [python, Path(__file__).with_name(script)], os.environ | {"JAX_PLATFORMS": "cpu"} | variables
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, env=env, stderr=log, **pipes) as process:

        def call(*request: Any) -> Any:
            time.sleep(0.05)  # Another's threads may still be spinning.
            print(json.dumps(request), file=process.stdin, flush=True)
            if not (answer := process.stdout.readline()):
                log.seek(0)
                sys.exit(log.read()[-3000:])
            return json.loads(answer)

        yield call


@contextlib.contextmanager
def peer_worker(script: str = "peers.py") -> Iterator[Worker]:
    """PyTorch, with its matmuls at full speed on any maker's processor."""
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("any_maker.c"), f"{folder}/any_maker.so"
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
        with worker(sys.executable, script, LD_PRELOAD=library) as call:
            yield call


def in_turn(rounds: int, calls: dict[Any, tuple[Any, ...]], warm_up: int = 1) -> dict[Any, list[Any]]:
    """Each call's results, from rounds that go through them all. The rounds that warm up are dropped."""
    results = [[call(*request) for call, *request in calls.values()] for _ in range(warm_up + rounds)]
    return dict(zip(calls, map(list, zip(*results[warm_up:], strict=True)), strict=True))


def fastest(rounds: list[dict[str, float]]) -> tuple[list[float], str]:
    """A peer's best speed in each round, and the setting that was best most often."""
    return [max(each.values()) for each in rounds], statistics.mode(max(each, key=each.get) for each in rounds)


def rate(speeds: list[float]) -> str:
    median = statistics.median(speeds)
    return f"{median:,.0f}" if median >= 100 else f"{median:.3g}"


def ratio(a: list[float], b: list[float], form: str = ".2f") -> str:
    """The median over the rounds, and the range."""
    ratios = [x / y for x, y in zip(a, b, strict=True)]
    return f"{statistics.median(ratios):{form}} ({min(ratios):{form}} to {max(ratios):{form}})"


def against(ours: list[float], peer: list[dict[str, float]]) -> str:
    theirs, setting = fastest(peer)
    line = f"{ratio(ours, theirs)} times the peer ({setting}: {rate(theirs)} a second)"
    return line if setting == "eager" else f"{line}, and {ratio(ours, [each['eager'] for each in peer])} times eager"
