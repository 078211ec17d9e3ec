"""Keeps a second job out of a folder in a bucket, which has no locks.

Each job keeps rewriting a file of its own, whose name is its claim. A newcomer watches any other claim. If that is
rewritten, its job is alive. If it stays as it is, its job was killed. No two clocks are compared.
"""

import contextlib
import itertools
import logging
import threading
import time
import uuid
from collections.abc import Callable, Iterator

from etils import epath

from relpos_jax import storage
from relpos_jax.errors import RelposError

log = logging.getLogger(__name__)

SECONDS_BETWEEN_RENEWALS = 2.0
SECONDS_TO_LAPSE = 20.0

_PREFIX = ".lease-"


@contextlib.contextmanager
def lease(folder: epath.Path, refusal: str) -> Iterator[Callable[[], None]]:
    """Raises `refusal` if another job is at work. It gives a function that raises if one has taken over since."""
    own = folder / f"{_PREFIX}{uuid.uuid4().hex}"
    is_held, is_over = threading.Event(), threading.Event()

    def renew() -> None:
        for count in itertools.count(1):
            if is_over.wait(SECONDS_BETWEEN_RENEWALS):
                return
            with contextlib.suppress(OSError), storage.as_os_errors():
                if own.name not in _claims(folder):
                    return
                storage.write(own, f"{'held' if is_held.is_set() else 'wanted'} {count}")

    def check() -> None:
        if own.name not in _claims(folder):
            raise RelposError(f"This job was silent for so long that another took over {folder}. It saves no more.")

    storage.write(own, "wanted 0")
    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        _wait_for_the_others(own, refusal)
        is_held.set()
        yield check
    finally:
        is_over.set()
        renewing.join()
        with contextlib.suppress(OSError), storage.as_os_errors():
            own.unlink(missing_ok=True)


def _wait_for_the_others(own: epath.Path, refusal: str) -> None:
    """Of two jobs that start together, the one whose claim sorts first goes on."""
    last_change: dict[str, tuple[str, float]] = {}
    while others := {name: text for name, text in _claims(own.parent).items() if name != own.name}:
        if not last_change:
            log.info("Another job has used %s. Waiting to see whether it still runs.", own.parent)
        for name, text in others.items():
            before, since = last_change.setdefault(name, (text, time.monotonic()))
            if text != before:
                if text.startswith("held") or name < own.name:
                    raise RelposError(refusal)
                last_change[name] = text, time.monotonic()
            elif time.monotonic() - since > SECONDS_TO_LAPSE:
                (own.parent / name).unlink(missing_ok=True)
        time.sleep(SECONDS_BETWEEN_RENEWALS / 2)


def _claims(folder: epath.Path) -> dict[str, str]:
    storage.forget_listings(folder)
    claims = {}
    with contextlib.suppress(FileNotFoundError):
        for path in folder.iterdir():
            if path.name.startswith(_PREFIX):
                with contextlib.suppress(FileNotFoundError):
                    claims[path.name] = path.read_text()
    return claims
