"""Imported by a job, this sends it SIGTERM at step 8, so that no test has to race it there."""

import os
import signal

from relpos_jax.training.monitor import Monitor


def watch_and_signal(monitor, step, *measured, watch=Monitor.watch):
    watch(monitor, step, *measured)
    if step == 8:
        os.kill(os.getpid(), signal.SIGTERM)


Monitor.watch = watch_and_signal
