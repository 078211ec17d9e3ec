"""Times us and the peers in turn on the CPU, and prints medians, and ratios with their range. Use an idle machine."""

import argparse
import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time

from rounds import Worker, against, fastest, in_turn, peer_worker, rate, ratio, worker

# A token's matmuls: 4 layers of 12 square matrices, the logits, and two products with each key that it sees.
# Training sees 384 keys on average, projects the memory to keys and values too, and has a backward pass.
_WEIGHTS, _KEY = 2 * (4 * 12 + 1) * 256**2, 2 * 4 * 2 * 256
FLOPS = {"train": 3 * (_WEIGHTS + 256 * _KEY + 384 * _KEY), "stream": _WEIGHTS + 1024 * _KEY}
_SMOL_WEIGHTS, _SMOL_KEY = 2 * 134_500_000, 2 * 30 * 2 * 576
_PYTHIA_WEIGHTS, _PYTHIA_KEY = 2 * 44_630_000, 2 * 6 * 2 * 512


def _milliseconds(speeds: list[float]) -> str:
    return f"{1000 / statistics.median(speeds):.0f} ms"


def _tokens(speeds: list[float]) -> str:
    return f"{rate(speeds)} tokens/s"


def _print_profile(seconds: dict[str, float]) -> None:
    total = sum(seconds.values())
    print("  Its profile:", ", ".join(f"{kind} {each / total:.0%}" for kind, each in seconds.items()))


def attention(ours: Worker, peer: Worker, dtype: str, rounds: int) -> None:
    kinds = ("none", "alibi", "t5", "shaw", "xl")
    calls = {kind: (ours, "attention", kind, dtype) for kind in kinds}
    calls |= {(kind, "peer"): (peer, "attention", kind, dtype) for kind in ("none", "alibi", "t5")}
    calls["xl", "dense"] = (*calls["xl"], "reference")
    _print_attention(ours, dtype, kinds, in_turn(rounds, calls))
    xla, torch = in_turn(rounds, {side: (side, "matmul_gflops") for side in (ours, peer)}).values()
    print(f"A large float32 matmul: {statistics.median(xla):.0f} GFLOP/s, {ratio(xla, torch)} times PyTorch's")


def schemes(ours: Worker, peer: Worker, dtype: str, rounds: int) -> None:
    costly = ("rerope", "deberta", "fire", "cope")
    kinds = ("none", "kerple", "sandwich", "xpos", "randomized", "fox", *costly)
    calls = {kind: (ours, "attention", kind, dtype) for kind in kinds}
    calls |= {(kind, "dense"): (*calls[kind], "reference") for kind in costly}
    calls |= {(kind, "peer"): (peer, "newer_scheme", kind) for kind in ("fox", "cope")}
    _print_attention(ours, dtype, kinds, in_turn(rounds, calls))


def _print_attention(ours: Worker, dtype: str, kinds: tuple[str, ...], found: dict) -> None:
    for kind in kinds:
        line = f"{kind}: {_milliseconds(found[kind])}, {ours('attention_mib', kind, dtype):.0f} MiB"
        line += f"; {ratio(found['none'], found[kind])} times the cost of none"
        if (kind, "dense") in found:
            memory = ours("attention_mib", kind, dtype, "reference")
            line += f"; {ratio(found[kind], found[kind, 'dense'])} times the speed of dense JAX ({memory:.0f} MiB)"
        if (kind, "peer") in found:
            line += f"; {against(found[kind], found[kind, 'peer'])}"
        print(line)


def model(ours: Worker, peer: Worker, dtype: str, rounds: int) -> None:
    ours("use_every_core")
    for job, kind in itertools.product(("train", "stream"), ("alibi", "t5")):
        calls = {"peer": (peer, job, kind, dtype), "limit": (ours, "matmul_gflops"), job: (ours, job, kind, dtype)}
        if job == "stream":
            calls["stream, in our own segments"] = (ours, job, kind, dtype, "none")
        found = in_turn(rounds, calls)
        _print_with_limit(kind, found, FLOPS[job])
        _print_profile(ours("profile", job, kind, dtype))


def _print_with_limit(title: str, found: dict, flops_for_a_token: int) -> None:
    theirs, limit = found.pop("peer"), [1e9 * each / flops_for_a_token for each in found.pop("limit")]
    for name, speeds in found.items():
        share = f"{ratio(speeds, limit, '.0%')} of the matmul limit, which is {ratio(limit, fastest(theirs)[0])}"
        print(f"{title} {name}: {_tokens(speeds)}; {against(speeds, theirs)}; {share}")


def decoding(ours: Worker, peer: Worker, _: str, rounds: int) -> None:
    """transformers' side is RoPE in every case. The limit is one read of the weights and the cache for each token."""
    small = ("rope", "alibi", "xl")
    for names, context, steps in ((small, 256, 256), (small, 2048, 256), (("smol",), 1024, 128)):
        size = ours("bytes_for_a_token", names[0], context + steps // 2)
        calls = {name: (ours, "decode", name, context, steps) for name in names}
        calls |= {"peer": (peer, "decode", names[0], context, steps), "limit": (ours, "bytes_a_second", size)}
        found = in_turn(rounds, calls)
        limit = [each / size for each in found["limit"]]
        for name in names:
            share = f"{ratio(found[name], limit, '.0%')} of the memory limit"
            print(f"{name} after {context}: {_tokens(found[name])}; {against(found[name], found['peer'])}; {share}")
        print(f"  That limit is {_tokens(limit)}, and {against(limit, found['peer'])}")
        whole, prompt = (ours("profile", "generate", names[0], context, count) for count in (steps + 1, 1))
        _print_profile({kind: max(whole[kind] - prompt[kind], 0) for kind in whole})


def scoring(ours: Worker, peer: Worker, _: str, rounds: int) -> None:
    """SmolLM2-135M. A single chunk is a single row."""
    ours("use_every_core")
    for length, chunks in ((1024, 4), (8192, 1)):
        calls = {"peer": (peer, "score", length), "limit": (ours, "matmul_gflops")}
        calls["score"] = (ours, "score", length, chunks)
        _print_with_limit(f"{chunks} x {length}", in_turn(rounds, calls), _SMOL_WEIGHTS + length // 2 * _SMOL_KEY)
        _print_profile(ours("profile", "score", length, chunks))


def tuning(ours: Worker, peer: Worker, _: str, rounds: int) -> None:
    """Pythia-70m, through `relpos train`."""
    ours("use_every_core")
    for rows, length in ((2, 512), (1, 2048)):
        calls = {"peer": (peer, "tune", rows, length), "limit": (ours, "matmul_gflops")}
        calls["tune"] = (ours, "tune", rows, length)
        flops = 3 * (_PYTHIA_WEIGHTS + length // 2 * _PYTHIA_KEY)
        _print_with_limit(f"{rows} x {length}", in_turn(rounds, calls), flops)
        _print_profile(ours("profile", "tune", rows, length))


def skipping(ours: Worker, _: Worker, dtype: str, rounds: int) -> None:
    for length in (1024, 2048, 8192, 16384):
        calls = {kind: (ours, "attention", kind, dtype, "auto", length, length) for kind in ("none", "alibi", "fox")}
        found = in_turn(rounds, calls)
        costs = ", ".join(f"{kind} {ratio(found['none'], found[kind])}" for kind in ("alibi", "fox"))
        print(f"At {length}, none takes {_milliseconds(found['none'])}. Of that time: {costs}")


def recurrence(ours: Worker, _: Worker, dtype: str, rounds: int) -> None:
    for length in (800, 3800):
        a, b = in_turn(rounds, {way: (ours, "xl_evaluation", way, length) for way in ("memory", "sliding")}).values()
        print(f"xl at {length}: {_tokens(a)} with memory, {_tokens(b)} recomputing: {ratio(a, b, ',.0f')} times")


def auto(ours: Worker, _: Worker, dtype: str, rounds: int) -> None:
    """The reference is left out above 2,048 keys, where it needs gigabytes."""
    for kind, length, times in itertools.product(("t5", "xl"), (64, 256, 1024, 8192), (1, 2)):
        names = ["auto", "cpu", "blockwise", *["reference"] * (times * length <= 2048)]
        found = in_turn(
            rounds, {name: (ours, "attention", kind, dtype, name, length, times * length) for name in names}
        )
        costs = ", ".join(f"{ratio(found[name], found['auto'])} of {name}'s" for name in names[1:])
        print(f"{kind:5} T={length:<5} S={times * length:<5} auto's time is {costs}")


def studies(_: Worker, __: Worker, dtype: str, rounds: int) -> None:
    """Times the default study and the quick one. Each round starts from a cold cache."""
    calls = {"default": (_study_seconds,), "quick": (_study_seconds, "--config", "quick")}
    for name, times in in_turn(rounds, calls, warm_up=0).items():
        print(f"{name}: {statistics.median(times):.0f} s ({min(times):.0f} to {max(times):.0f})")


def _study_seconds(*options: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "relpos_jax", "study", "--workdir", f"{folder}/study", *options]
        start = time.perf_counter()
        subprocess.run(command, env=os.environ | {"RELPOS_CACHE": folder}, capture_output=True, check=True)
        return time.perf_counter() - start


def main() -> None:
    every_part = (attention, schemes, skipping, model, decoding, scoring, tuning, recurrence, auto, studies)
    parts = {part.__name__: part for part in every_part}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32", help="for both sides")
    parser.add_argument("--python", default=sys.executable, help="for our side, to try another jax")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    for name in arguments.parts:
        with worker(arguments.python, "ours.py") as ours, peer_worker() as peer:
            print(f"# {name}: {ours('version')}, {arguments.dtype}")
            parts[name](ours, peer, arguments.dtype, arguments.rounds)


if __name__ == "__main__":
    main()
