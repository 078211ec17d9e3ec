"""Times us and the peers in turn on the CPU, and prints medians and median ratios. Run it on an idle machine."""

import argparse
import contextlib
import itertools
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

# A token's matmuls: 4 layers of 12 square matrices, the logits, and two products with each key that it sees.
# Training sees 384 keys on average, projects the memory to keys and values too, and has a backward pass.
_WEIGHTS, _KEY = 2 * (4 * 12 + 1) * 256**2, 2 * 4 * 2 * 256
FLOPS = {"train": 3 * (_WEIGHTS + 256 * _KEY + 384 * _KEY), "stream": _WEIGHTS + 1024 * _KEY}


@contextlib.contextmanager
def worker(python: str, script: str) -> Iterator[Worker]:
    """Each library gets a process of its own, so that their thread pools and settings never meet."""
    command, env = [python, Path(__file__).with_name(script)], os.environ | {"JAX_PLATFORMS": "cpu"}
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


def in_turn(rounds: int, calls: dict[Any, tuple[Any, ...]]) -> dict[Any, list[float]]:
    """Each call's results, from rounds that go through them all. A first round warms up, and is dropped."""
    results = [[call(*request) for call, *request in calls.values()] for _ in range(rounds + 1)]
    return dict(zip(calls, map(list, zip(*results[1:], strict=True)), strict=True))


def ratio(a: list[float], b: list[float]) -> float:
    return statistics.median(x / y for x, y in zip(a, b, strict=True))


def attention(ours: Worker, peer: Worker, dtype: str, rounds: int) -> None:
    calls = {}
    for kind in ("none", "alibi", "t5", "shaw", "xl"):
        calls[kind] = (ours, "attention", kind, dtype)
        if kind != "shaw":
            calls[kind, "peer"] = (*calls[kind], "reference") if kind == "xl" else (peer, "attention", kind, dtype)
    found = in_turn(rounds, calls)
    for kind in (kind for kind in calls if isinstance(kind, str)):
        line = f"{kind:6}{1000 * statistics.median(found[kind]):6.0f} ms {ours('attention_mib', kind, dtype):4.0f} MiB"
        line += f"  {ratio(found[kind], found['none']):.2f}x the cost of none"
        if theirs := found.get((kind, "peer")):
            name = "dense" if kind == "xl" else "SDPA"
            line += (
                f"  {ratio(theirs, found[kind]):.2f}x the speed of {name} ({1000 * statistics.median(theirs):.0f} ms)"
            )
        print(line)


def schemes(ours: Worker, peer: Worker, dtype: str, rounds: int) -> None:
    in_strips = ("fire", "cope", "deberta", "rerope")
    kinds = ("none", "kerple", "sandwich", "xpos", "randomized", "fox", *in_strips)
    calls = {(kind, "ours"): (ours, "attention", kind, dtype) for kind in kinds}
    calls |= {(kind, "dense"): (ours, "attention", kind, dtype, "reference") for kind in in_strips}
    calls |= {(kind, "x-transformers"): (peer, "newer_scheme", kind) for kind in ("fox", "cope")}
    found = in_turn(rounds, calls)
    for (kind, who), times in found.items():
        line = f"{kind:11}{who:15}{1000 * statistics.median(times):6.0f} ms"
        if who != "x-transformers":
            line += f"{ours('attention_mib', *calls[kind, who][2:]):6.0f} MiB"
        base, name = (found["none", "ours"], "none") if who == "ours" else (found[kind, "ours"], "ours")
        print(f"{line}  {ratio(times, base):.2f}x the cost of {name}")


def model(ours: Worker, peer: Worker, dtype: str, rounds: int) -> None:
    for job, kind in itertools.product(("train", "stream"), ("alibi", "t5")):
        calls = {"peer": (peer, job, kind, dtype), "limit": (ours, "matmul_gflops"), job: (ours, job, kind, dtype)}
        if job == "stream":
            calls["stream, in our own segments"] = (ours, job, kind, dtype, "none")
        found = in_turn(rounds, calls)
        theirs, limit = found.pop("peer"), [1e9 * each / FLOPS[job] for each in found.pop("limit")]
        for name, speeds in found.items():
            both = f"{statistics.median(speeds):,.0f} tokens/s, x-transformers {statistics.median(theirs):,.0f}"
            share = f"{ratio(speeds, limit):.0%} of the matmul limit, which is {ratio(limit, theirs):.2f}x"
            print(f"{kind} {name}: {both}: {ratio(speeds, theirs):.2f}x; {share}")


def auto(ours: Worker, _: Worker, dtype: str, rounds: int) -> None:
    """The reference is left out above 2,048 keys, where it needs gigabytes."""
    for kind, length, times in itertools.product(("t5", "xl"), (64, 256, 1024, 8192), (1, 2)):
        names = ["auto", "cpu", "blockwise", *["reference"] * (times * length <= 2048)]
        found = in_turn(
            rounds, {name: (ours, "attention", kind, dtype, name, length, times * length) for name in names}
        )
        costs = ", ".join(f"{ratio(found['auto'], found[name]):.2f}x {name}'s" for name in names[1:])
        print(f"{kind:5} T={length:<5} S={times * length:<5} auto takes {costs}")


def decoding(ours: Worker, _: Worker, dtype: str, rounds: int) -> None:
    for length in (800, 3800):
        a, b = in_turn(rounds, {way: (ours, "xl_evaluation", way, length) for way in ("memory", "sliding")}).values()
        speeds = f"{statistics.median(a):,.0f} tokens/s with memory, {statistics.median(b):.2f} recomputing"
        print(f"xl at {length}: {speeds}: {ratio(a, b):,.0f}x")
    for steps, speeds in in_turn(rounds, {steps: (ours, "generation", steps) for steps in (256, 1024, 4096)}).items():
        print(f"generating {steps} tokens: {statistics.median(speeds):,.0f} tokens/s")


def main() -> None:
    parts = {part.__name__: part for part in (attention, schemes, model, decoding, auto)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="for both sides")
    parser.add_argument("--python", default=sys.executable, help="for our side, to try another jax")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for name in arguments.parts:
        with worker(arguments.python, "ours.py") as ours, worker(sys.executable, "peers.py") as peer:
            print(f"# {name}: {ours('version')}, {arguments.dtype}")
            parts[name](ours, peer, arguments.dtype, arguments.rounds)
            if name == "attention":
                print(f"A large float32 matmul: {max(ours('matmul_gflops') for _ in range(5)):.0f} GFLOP/s")


if __name__ == "__main__":
    main()
