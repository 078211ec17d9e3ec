"""How time and peak memory grow with the text, in preparing it and in evaluating on it. Linux; needs 3 GB of disk."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

PREPARE = """
import sys, time
from relpos_jax.data.config import DataConfig
from relpos_jax.data.dataset import open_dataset
start = time.perf_counter()
open_dataset(DataConfig(source=sys.argv[1]))
print(f"{time.perf_counter() - start:.1f} s after starting Python.")
"""


def measure(label: str, cache: str, *arguments: object) -> None:
    start, command = time.perf_counter(), [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, env=os.environ | {"RELPOS_CACHE": cache}, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{command} failed.")
    print(f"{label}: {time.perf_counter() - start:.1f} s, peak {usage.ru_maxrss * 1024 / 1e6:.0f} MB", flush=True)


def main() -> None:
    words = np.random.default_rng(0).choice(["to", "be", "or", "not", "café", "that\r\n"], 300_000)
    megabyte = " ".join(words).encode()[:999_990].decode(errors="ignore").encode().ljust(10**6)
    for size in (1, 250, 500, 1000):
        with tempfile.TemporaryDirectory() as folder:
            with Path(folder, "text.txt").open("wb") as file:
                file.writelines(megabyte for _ in range(size))
            measure(f"Preparing {size} MB", folder, "-c", PREPARE, file.name)
    with tempfile.TemporaryDirectory() as folder:
        run = ["--workdir", f"{folder}/run", "--set=eval.split=train", "--set=eval.lengths=[1024]"]
        measure("Training one step", folder, "-m", "relpos_jax", "train", *run, "--set=train.steps=1")
        for count in (100_000, 1_000_000):
            measure(
                f"Scoring {count:,} bytes", folder, "-m", "relpos_jax", "eval", *run, f"--set=eval.max_tokens={count}"
            )


def score_at_once() -> None:
    """All its logits would take 3.2 GB. This needs the extra `pretrained`, and the hub."""
    settings = ["init_from=HuggingFaceTB/SmolLM2-135M", "eval.protocols=[chunked]", "eval.lengths=[16384]"]
    flags = [f"--set={each}" for each in [*settings, "eval.max_tokens=16384", "eval.split=all", "mesh.data=1"]]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text.txt").write_text(" ".join(map(str, range(5000))))
        run = ["--workdir", f"{folder}/run", f"--set=data.source={folder}/text.txt"]
        measure("SmolLM2-135M, 16,384 tokens at once", folder, "-m", "relpos_jax", "eval", *run, *flags)


if __name__ == "__main__":
    score_at_once() if "--pretrained" in sys.argv else main()
