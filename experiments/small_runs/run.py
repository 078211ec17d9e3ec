"""Counts the host's work for gpu_study.toml, on a CPU that is arranged as one accelerator would be.

The model is narrow and the runs are short, which changes no count of programs, nor the host's work for a step.
"""

import collections
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax

import relpos_jax as rp
from relpos_jax.config import parse
from relpos_jax.data.corpus import Corpus
from relpos_jax.evaluation import batching
from relpos_jax.study import plan
from relpos_jax.training import step
from relpos_jax.training.loop import Loop
from relpos_jax.training.monitor import Monitor

STEPS = 100
CHANGES = ["model.d_model=16", "model.num_heads=1", "model.dtype=float32", "study.seeds=[0, 1]"]
CHANGES += [f"train.steps={STEPS}", "eval.max_tokens=30000"]

seconds: dict[str, list[float]] = collections.defaultdict(list)


def watch(owner: Any, name: str) -> None:
    """Notes the processor's time that each call takes in its own thread, which leaves out any waiting."""
    original: Callable[..., Any] = getattr(owner, name)

    def watched(*arguments: Any) -> Any:
        start, result = time.thread_time(), original(*arguments)
        seconds[name].append(time.thread_time() - start)
        return result

    setattr(owner, name, watched)


def main(source: str) -> None:
    programs: collections.Counter[str] = collections.Counter()

    def note_a_program(event: str, _: float, fun_name: str = "", **__: Any) -> None:
        programs.update([fun_name] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(note_a_program)
    for owner, name, value in ((batching, "is_cpu", False), (step, "is_small", True)):
        mock.patch.object(owner, name, return_value=value).start()
    mock.patch.object(plan, "_is_small_for_an_accelerator", return_value=True).start()
    for owner, name in ((Loop, "run"), (Loop, "_save"), (Monitor, "watch"), (Corpus, "training_batch")):
        watch(owner, name)

    config = Path(__file__).parents[2] / "configs" / "gpu_study.toml"
    with tempfile.TemporaryDirectory() as folder:
        rp.run_study(folder, parse.read(config, [*CHANGES, f"data.source={source}"]))
    runs, draws = len(seconds["run"]), seconds["training_batch"]
    print(f"{runs} runs of {STEPS} steps compile {programs.total()} programs: {dict(programs.most_common())}")
    print(f"They make {len(seconds['watch']):,} dispatches, and draw {len(draws):,} batches.")
    in_the_loop = min(whole - saving for whole, saving in zip(seconds["run"], seconds["_save"], strict=True)) / STEPS
    drawing = statistics.median(draws) * len(draws) / runs / STEPS
    print(
        f"For each step the host spends {1000 * in_the_loop:.2f} ms in the loop, and {1000 * drawing:.2f} ms drawing."
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
