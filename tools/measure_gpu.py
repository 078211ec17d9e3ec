"""Uses half an hour of a GPU: checks the kernels, times each job beside its peer or its limit, profiles and tunes.

What matters most comes first. Run it again with the same output, and it takes only the stages that have not passed.
"""

import argparse
import statistics
import time
from pathlib import Path

from relpos_jax import storage, tables
from relpos_jax.data.config import DataConfig
from relpos_jax.runs.metrics_log import read_metrics
from tools.check_device import backends, relpos
from tools.stages import Failure, Record, Stage, Work, run_stages

FORMAT_VERSION = 1

_GPU_STUDY = Path(__file__).parents[1] / "configs" / "gpu_study.toml"


def _timed(stage: Stage, what: str) -> str:
    """Runs a part of timings.py. The rows that it has written are kept, even if it then fails."""
    output = stage.folder / "rows.json"
    try:
        stage.run(["tools.timings", what, str(output), *["--short"] * stage.short])
    finally:
        rows: list[tables.Row] = storage.read_json(output)["rows"] if output.exists() else []
        stage.record["rows"] = rows
        print(*stage.record["commands"][-1]["printed"], sep="\n", flush=True)
    if broken := [row for row in rows if row.get("is_needed") and "ms" not in row]:
        raise Failure("; ".join(f"{row['measured']}: {row['note']}" for row in broken))
    return f"{sum('ms' in row for row in rows)} of {len(rows)} timed"


def attention(stage: Stage) -> str:
    return _timed(stage, "attention")


def recipes(stage: Stage) -> str:
    return _timed(stage, "recipes")


def decoding(stage: Stage) -> str:
    return _timed(stage, "decoding")


def small_runs(stage: Stage) -> str:
    """Times gpu_study.toml with no compiled program at hand. Its text is the default one, which needs no download."""
    settings: Record = {"data.source": DataConfig.source}
    if stage.short:
        settings |= {"model.num_layers": 1, "model.d_model": 16, "train.steps": 100, "train.segment_length": 16}
        settings |= {"study.schemes": ["alibi"], "eval.lengths": [16], "eval.max_tokens": 1000}
    command = relpos("study", "--config", _GPU_STUDY, "--workdir", stage.folder / "study", settings=settings)
    start = time.monotonic()
    stage.run(command, JAX_COMPILATION_CACHE_DIR=str(stage.folder / "compiled"))
    logs = {path.parent.name: read_metrics(path) for path in stage.folder.glob("study/runs/*/metrics.jsonl")}
    stage.record["tokens_per_second"] = speeds = {name: rows[-1]["tokens_per_second"] for name, rows in logs.items()}
    median = statistics.median(speeds.values())
    return f"{len(speeds)} runs in {time.monotonic() - start:.0f} s from cold, training at {median:,.0f} tokens/s"


def peers(stage: Stage) -> str:
    return _timed(stage, "peers")


def full_size_tests(stage: Stage) -> str:
    tests = [f"tests/attention/test_{name}.py" for name in ("on_a_gpu", "reach", "decoding_kernel")]
    return stage.run(["pytest", "-q", "-n", "auto", *tests, "-k", "gpu or decoding"])


def tuning(stage: Stage) -> str:
    return _timed(stage, "tuning")


_IN_ORDER = backends, attention, recipes, decoding, small_runs, peers, full_size_tests, tuning
STAGES: list[Work] = [(each, 0.7) for each in _IN_ORDER]


def main() -> None:
    names = [work.__name__ for work, _ in STAGES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stages", nargs="+", choices=names, default=names)
    parser.add_argument("--short", action="store_true", help="tiny sizes, to try the script itself")
    parser.add_argument("--seconds", type=float, default=1700, help="for all the stages; default: %(default)s")
    parser.add_argument("--output", type=Path, default="measure-gpu.json", help="default: %(default)s")
    arguments = parser.parse_args()
    chosen = [each for each in STAGES if each[0].__name__ in arguments.stages]
    chosen[-1] = chosen[-1][0], 1.0
    output = arguments.output
    report = storage.read_json(storage.resolve(output)) if output.exists() else {"format_version": FORMAT_VERSION}
    run_stages(chosen, report, output, arguments.short, arguments.seconds)


if __name__ == "__main__":
    main()
