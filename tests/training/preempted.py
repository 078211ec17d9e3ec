"""The `relpos` command, after a first argument that names when the second host gets SIGTERM. Both wait there."""

import os
import signal
import sys
import time

from jax._src.distributed import global_state
from orbax.checkpoint import CheckpointManager

from relpos_jax import distributed
from relpos_jax.cli.main import main
from relpos_jax.config import parse
from relpos_jax.evaluation.scorer import Scorer
from relpos_jax.runs.checkpoints import Writer
from relpos_jax.study import runner
from relpos_jax.training.monitor import Monitor


def wait_for_the_hosts():
    """XLA looks for the signal once a second. Then each host posts how many calls it has made."""
    while len(global_state.client.key_value_dir_get("PREEMPTION_CURRENT_COUNTER")) < 2:
        time.sleep(0.01)


def terminate():
    if "--process-id=1" in sys.argv:
        os.kill(os.getpid(), signal.SIGTERM)
    if global_state.client:
        wait_for_the_hosts()


def before(owner, name, when=lambda *_: True, do=terminate):
    original = getattr(owner, name)

    def signalled(*arguments, **named):
        if when(*arguments):
            do()
        return original(*arguments, **named)

    setattr(owner, name, signalled)


def after(owner, name):
    original = getattr(owner, name)

    def signalled(*arguments, **named):
        original(*arguments, **named)
        terminate()

    setattr(owner, name, signalled)


def before_joining():
    before(distributed, "join")
    before(parse, "read", do=wait_for_the_hosts)


MOMENTS = {
    "before_joining": before_joining,
    "in_start_up": lambda: before(parse, "read"),
    "at_step_8": lambda: before(Monitor, "watch", lambda _, step, *__: step == 8),
    "before_a_save": lambda: before(Writer, "save", lambda _, step, *__: step % 5 == 0),
    "within_a_save": lambda: before(CheckpointManager, "save", lambda _, step: step % 5 == 0),
    "after_a_save": lambda: after(Writer, "save"),
    "in_reading_back": lambda: before(Writer, "_read_back"),
    "while_one_is_written": lambda: before(Monitor, "watch", lambda _, step, *__: step % 5 == 1 < step),
    "in_scoring": lambda: before(Scorer, "_run"),
    "after_a_run": lambda: after(runner, "train_run"),
}

if __name__ == "__main__":
    MOMENTS[sys.argv[1]]()
    main(sys.argv[2:])
