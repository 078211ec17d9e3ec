"""Times a training step at batch 1 with each core on half of the sequence, in turn with one device that has both.

Under `taskset -c 0` with `--context 1`, it times one core alone.
"""

import argparse
import statistics

from relpos_jax import runtime
from relpos_jax.bench.attention import median_ms
from relpos_jax.bench.run import step_job
from relpos_jax.config import parse
from relpos_jax.config.resolve import resolve

_MODEL = {"model.num_layers": 4, "model.d_model": 256, "train.batch_size": 1, "eval.split": "validation"}
_CASES = [("rope", 4, 2048), ("rope", 4, 8192), ("xl", 4, 8192), ("shaw", 4, 8192), ("xl", 1, 8192), ("fire", 4, 2048)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    runtime.configure(use_every_core=True)
    for scheme, heads, length in _CASES:
        settings = _MODEL | {"model.scheme": scheme, "model.num_heads": heads, "train.segment_length": length}
        jobs = [step_job(resolve(parse.read(settings | {"mesh.context": n}), None)) for n in arguments.context]
        rounds = [[median_ms(job.run, 1) for job in jobs] for _ in range(arguments.rounds)]
        times = " and ".join(f"{statistics.median(each):,.0f}" for each in zip(*rounds, strict=True))
        gains = sorted(each[0] / each[-1] for each in rounds)
        gain = f"{statistics.median(gains):.2f} ({gains[0]:.2f} to {gains[-1]:.2f})"
        print(f"{scheme}, {heads} heads, length {length:,}: {times} ms, a gain of {gain}", flush=True)


if __name__ == "__main__":
    main()
