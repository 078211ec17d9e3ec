"""Shows progress in a terminal, a notebook or a log file."""

import os
import sys

from tqdm.auto import tqdm

from relpos_jax import distributed


def progress_bar(label: str, total: int, initial: int = 0, leave: bool = True) -> tqdm:
    """Makes a progress bar, which a log file gets only seldom. Only a terminal gets the codes that move the cursor."""
    terminal = os.isatty(2)
    watched = terminal or "ipykernel" in sys.modules
    return tqdm(
        desc=label,
        total=total,
        initial=initial,
        leave=leave,
        disable=not distributed.is_leader(),
        mininterval=0.2 if watched else 30,
        maxinterval=60,
        position=None if terminal else 0,
    )
