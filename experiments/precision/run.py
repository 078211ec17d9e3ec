"""Trains a small model of fineweb.toml's design in float32 and in bfloat16, and compares their curves over seeds.

With no accelerator, the bfloat16 runs attend by the interpreted TPU kernel, which rounds where the GPU's kernels do.
"""

import argparse
import contextlib
import statistics
import tempfile
from pathlib import Path
from unittest import mock

import jax

import relpos_jax as rp
from relpos_jax.attention import dispatch
from relpos_jax.attention.tpu import backend as pallas
from relpos_jax.runs.metrics_log import read_metrics

SETTINGS = {
    "model": {"scheme": "rope", "num_layers": 3, "d_model": 128, "num_heads": 2, "activation": "gelu", "init_std": 0.02}
    | {"qkv_bias": True, "out_bias": True, "logit_bias": False, "scale_embeddings": False},
    "train": {"steps": 2000, "batch_size": 8, "segment_length": 128, "learning_rate": 2e-3, "beta2": 0.95}
    | {"weight_decay": 0.1, "log_every": 50, "validate_every": 250, "validate_tokens": 65_536},
}


def curve(source: str, dtype: str, seed: int) -> dict[int, float]:
    """Returns the validation loss by step."""
    interpreted = mock.patch.object(
        dispatch, "as_function", lambda _: lambda x: pallas.attend(x.plain(), tile=128, interpret=True)
    )
    needs_it = dtype == "bfloat16" and jax.default_backend() == "cpu"
    with tempfile.TemporaryDirectory() as folder, interpreted if needs_it else contextlib.nullcontext():
        own = {"model": SETTINGS["model"] | {"dtype": dtype}, "train": SETTINGS["train"] | {"seed": seed}}
        rp.train(f"{folder}/run", own | {"data": {"source": source}})
        rows = read_metrics(Path(folder, "run", "metrics.jsonl"))
    return {row["step"]: row["validation_bits_per_byte"] for row in rows if "validation_bits_per_byte" in row}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a file or a folder of text")
    parser.add_argument("--seeds", type=int, default=5)
    arguments = parser.parse_args()
    pairs = [
        [curve(arguments.source, each, seed) for each in ("float32", "bfloat16")] for seed in range(arguments.seeds)
    ]

    print("| Step | float32 | Its seeds' range | bfloat16 | Its seeds' range | bfloat16 less float32, by seed |")
    print("|--:|--:|--:|--:|--:|--:|")
    for step in pairs[0][0]:
        wide, narrow = ([pair[side][step] for pair in pairs] for side in (0, 1))
        gaps = [b - a for a, b in zip(wide, narrow, strict=True)]
        cells = [f"{statistics.mean(x):.3f} | {min(x):.3f} to {max(x):.3f}" for x in (wide, narrow)]
        print(f"| {step:,} | {' | '.join(cells)} | {min(gaps):+.3f} to {max(gaps):+.3f} |")


if __name__ == "__main__":
    main()
