"""Watches a run's steps go by."""

import math
import time
from collections.abc import Callable

from tqdm.auto import tqdm

from relpos_jax.config.schema import TrainConfig
from relpos_jax.errors import DivergedError
from relpos_jax.runs.metrics_log import LogRow, MetricsLog
from relpos_jax.training.step import Measured
from relpos_jax.training.usage import Usage


class Monitor:
    """Reads each step's measurements, stops on one that is not finite, and logs some. Only the leader has a log."""

    def __init__(self, train: TrainConfig, metrics: MetricsLog | None, bar: tqdm, usage: Usage) -> None:
        self._train, self._metrics, self._bar, self._usage = train, metrics, bar, usage
        self._unread: tuple[int, int, float, Measured] | None = None
        self._restart_clock()

    def watch(self, step: int, count: int, rate: float, measured: Measured) -> None:
        """Takes the `count` steps up to `step`, just dispatched. It reads those before, so the device never waits."""
        self.catch_up()
        self._unread = step, count, rate, measured

    def catch_up(self, validate: Callable[[], LogRow] | None = None) -> None:
        """Waits for the newest steps and reads them. With `validate`, the last is logged with those scores."""
        if self._unread is None:
            return
        (last, count, rate, measured), self._unread = self._unread, None
        by_step = measured.by_step(count)
        for step, values in enumerate(by_step, last + 1 - count):
            for name, value in zip(Measured._fields, values, strict=True):
                if not math.isfinite(value):
                    raise DivergedError(
                        f"Training diverged: the {name} is non-finite ({value}) at step {step}. "
                        "Any checkpoints are whole. Try a lower train.learning_rate."
                    )
        self._steps_timed += count
        if validate or last % self._train.log_every == 0 or last == self._train.steps:
            newest = dict(zip(Measured._fields, by_step[-1], strict=True))
            self._log({"step": last, "learning_rate": rate} | newest, validate)
        self._bar.update(count)

    def amend(self, step: int, values: LogRow) -> None:
        if self._metrics:
            self._metrics.amend(step, values)
        self._restart_clock()

    def flush(self) -> None:
        if self._metrics:
            self._metrics.flush()

    def _log(self, row: LogRow, validate: Callable[[], LogRow] | None) -> None:
        tokens = self._steps_timed * self._train.batch_size * self._train.step_length
        row |= self._usage.measure(tokens / (time.perf_counter() - self._clock_start))
        if validate:
            row |= validate()
        if self._metrics:
            self._metrics.add(row)
        shown = {"loss": f"{row['loss']:.3f}"}
        if "share_of_peak_flops" in row:
            shown["MFU"] = f"{row['share_of_peak_flops']:.0%}"
        self._bar.set_postfix(shown, refresh=False)
        self._restart_clock()

    def _restart_clock(self) -> None:
        self._clock_start, self._steps_timed = time.perf_counter(), 0
