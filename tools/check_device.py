"""Tries the whole product on this machine's device, in under nine minutes and with no download."""

import argparse
import json
import subprocess
import time
from pathlib import Path
from typing import Any

from relpos_jax import storage, tables
from relpos_jax.runs.metrics_log import read_metrics
from tools.stages import Failure, Record, Stage, Work, run_stages

FORMAT_VERSION = 3
SECONDS = 525


def relpos(*arguments: object, settings: Record) -> list[str]:
    return ["relpos_jax", *map(str, arguments), *(f"--set={key}={json.dumps(x)}" for key, x in settings.items())]


def backends(stage: Stage) -> str:
    return stage.run(["tools.check_kernels"])


def kill_and_resume(stage: Stage) -> str:
    """Checks that a run which is killed in the middle ends with the losses of one that was not."""
    settings: Record = {"model.memory_length": 128, "model.num_heads": 1, "model.dropout": 0.1}
    settings |= {"train.batch_size": 8, "train.segment_length": 128, "train.learning_rate": 1e-3}
    settings |= {"train.log_every": 1, "train.checkpoint_every": 10, "train.validate_every": 0}
    settings |= {"train.deterministic": True, "train.schedule": "constant", "train.schedule_steps": 100}
    if not stage.is_cpu:
        settings["model.dtype"] = "bfloat16"
    killed, calm = stage.folder / "killed", stage.folder / "calm"

    def losses(workdir: Any) -> list[float]:
        return [row["loss"] for row in read_metrics(workdir / "metrics.jsonl")]

    with stage.started(relpos("train", "--workdir", killed, settings=settings | {"train.steps": 10**6})) as process:
        while len(losses(killed)) < 25:
            if process.poll() is not None or not stage.seconds_left:
                raise Failure("relpos train did not reach step 25.")
            time.sleep(0.05)
    settings["train.steps"] = len(losses(killed)) + 10
    for workdir in (killed, calm):
        stage.run(relpos("train", "--workdir", workdir, settings=settings))

    stage.record["provenance"] = provenance = storage.read_json(killed / "provenance.json")
    stage.record["last_step"] = read_metrics(calm / "metrics.jsonl")[-1]
    if losses(killed) != losses(calm):
        stage.record["losses"] = {"killed": losses(killed), "calm": losses(calm)}
        raise Failure("The resumed run's losses differ from the undisturbed run's.")
    backend = provenance["stretches"][-1]["software"]["backend"]
    return f"{len(losses(calm))} losses are bit for bit the same, on the backend {backend}"


def bench(stage: Stage) -> str:
    """The benchmark fills its time. On a GPU the last measurement can take longer to compile than is left for it."""
    settings: Record = {"bench.seconds": max(stage.seconds_left - 45, 1)}
    if stage.short:
        settings |= {"bench.schemes": ["t5"], "bench.length": 128, "bench.repeats": 1, "model.num_layers": 1}
    output, ending = stage.folder / "bench.json", ""
    try:
        stage.run(relpos("bench", "--output", output, settings=settings))
    except subprocess.TimeoutExpired:
        if not output.exists():
            raise
        ending = ", and time ran out during the next"
    finally:
        stage.record["bench"] = report = storage.read_json(output) if output.exists() else {}

    notes = [row for row in report["results"] if "ms" not in row]
    broken = [row for row in notes if not row["note"].startswith("Skipped")]
    if broken:
        raise Failure("; ".join(f"{row['measured']} on {row['backend']}: {row['note']}" for row in broken))
    return f"{len(report['results']) - len(notes)} timed, {len(notes)} skipped{ending}"


def default_study(stage: Stage) -> str:
    settings: Record = {"train.steps": 60, "eval.lengths": [64]} if stage.short else {}
    if stage.short or not stage.is_cpu:  # A GPU takes a minute to compile each scheme's programs.
        settings["study.schemes"] = ["alibi", "xl"]
    stage.run(relpos("study", "--workdir", stage.folder, settings=settings))
    wanted = {"metric": "bits_per_byte", "protocol": "chunked", "length": 64}
    rows = [row for row in tables.read(stage.folder / "results.csv") if wanted.items() <= row.items()]
    stage.record["bits_per_byte"] = scores = {row["variant"]: row["value"] for row in rows}

    # Guessing scores 8. Whatever the version of Python whose library is the text, the default study ends below 4.5.
    most = 6 if stage.short else 4.5
    if unlearned := [name for name, score in scores.items() if score is None or score > most]:
        raise Failure(f"{', '.join(unlearned)} did not learn.")
    return f"{len(scores)} schemes reach {min(scores.values()):.2f} to {max(scores.values()):.2f} bits per byte"


STAGES: list[Work] = [
    (backends, 0.45),
    (kill_and_resume, 0.3),
    (bench, 0.45),
    (default_study, 1.0),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="a small benchmark and a small study")
    parser.add_argument("--seconds", type=float, default=SECONDS, help="for all the stages; default: %(default)s")
    parser.add_argument("--output", default="check-device.json", help="default: %(default)s")
    arguments = parser.parse_args()
    run_stages(STAGES, {"format_version": FORMAT_VERSION}, Path(arguments.output), arguments.short, arguments.seconds)


if __name__ == "__main__":
    main()
