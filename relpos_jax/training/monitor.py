"""Watches a run's steps go by."""

import dataclasses
import math
import os
import time
from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm

from relpos_jax.errors import DivergedError
from relpos_jax.training import hosts
from relpos_jax.training.config import TrainConfig
from relpos_jax.training.metrics import MetricsLog


def bar_options() -> dict[str, Any]:
    """A log file gets a progress bar too, but seldom, and with no codes that move the cursor."""
    shown: dict[str, Any] = {"mininterval": 0.2} if os.isatty(2) else {"mininterval": 30, "position": 0}
    return shown | {"disable": not hosts.is_leader(), "maxinterval": 60}


@dataclasses.dataclass
class Monitor:
    """Reads each step's measurements, stops on one that is not finite, and logs some."""

    train: TrainConfig
    metrics: MetricsLog | None
    bar: tqdm
    pending: dict[str, Any] | None = None
    _since: float = dataclasses.field(default_factory=time.perf_counter)
    _steps: int = 0

    def settle(self, validate: Callable[[], dict[str, float]] | None = None) -> None:
        if self.pending is None:
            return
        row = {name: value if name == "step" else float(value) for name, value in self.pending.items()}
        self.pending, self._steps, step = None, self._steps + 1, row["step"]
        for name in ("loss", "gradient_norm"):
            if not math.isfinite(row[name]):
                raise DivergedError(
                    f"Training diverged: the {name} is non-finite ({row[name]}) at step {step}. "
                    "Any checkpoints are whole. Try a lower train.learning_rate."
                )
        if validate or step % self.train.log_every == 0 or step == self.train.steps:
            tokens = self._steps * self.train.batch_size * self.train.step_length
            row["tokens_per_second"] = round(tokens / (time.perf_counter() - self._since), 1)
            row |= validate() if validate else {}
            if self.metrics:
                self.metrics.add(row)
            self.bar.set_postfix(loss=f"{row['loss']:.3f}", refresh=False)
            self._since, self._steps = time.perf_counter(), 0
        self.bar.update()

    def flush(self) -> None:
        if self.metrics:
            self.metrics.flush()
