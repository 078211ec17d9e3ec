"""A lock ends with its process. It is `flock` or, in a bucket or on a file system without that, a lease.

For a lease, each job keeps rewriting a file of its own, whose name is its claim. A newcomer watches any other claim.
If that is rewritten, its job is alive. If it stays as it is, its job was killed. No two clocks are compared.
"""

import contextlib
import errno
import itertools
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import filelock
from etils import epath

from relpos_jax import storage
from relpos_jax.errors import RelposError

log = logging.getLogger(__name__)

SECONDS_BETWEEN_RENEWALS = 2.0
SECONDS_TO_LAPSE = 20.0

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class _Taken(RelposError):
    pass


@contextlib.contextmanager
def lock(path: epath.PathLike, refusal: str | None = None) -> Iterator[Callable[[], None]]:
    """Waits its turn or, given a `refusal`, raises that. It gives a function that raises if a lease has been lost.

    In a bucket only a refusal takes a lease. What waits is a rewrite of one file, within a job that holds the folder.
    """
    with contextlib.ExitStack() as stack:
        needs_a_lease = not storage.is_local(path) and refusal is not None
        if storage.is_local(path):
            try:
                timeout = -1 if refusal is None else 0
                stack.enter_context(filelock.FileLock(os.fspath(path), timeout=timeout, fallback_to_soft=False))
            except filelock.Timeout:
                raise RelposError(refusal) from None
            except OSError as error:
                if not (needs_a_lease := error.errno in _NO_FLOCK):
                    raise
        check: Callable[[], None] = lambda: None  # noqa: E731
        while needs_a_lease:
            with contextlib.suppress(*[] if refusal else [_Taken]):
                check, needs_a_lease = stack.enter_context(_lease(storage.resolve(path), refusal or "")), False
        yield check


@contextlib.contextmanager
def _lease(path: epath.Path, refusal: str) -> Iterator[Callable[[], None]]:
    folder = path.parent
    own = folder / f"{path.name.removesuffix('lock')}lease-{uuid.uuid4().hex}"
    is_held, is_over = threading.Event(), threading.Event()

    def renew() -> None:
        for count in itertools.count(1):
            if is_over.wait(SECONDS_BETWEEN_RENEWALS):
                return
            with contextlib.suppress(OSError), storage.as_os_errors():
                if own.name not in _claims(own):
                    return
                storage.write(own, f"{'held' if is_held.is_set() else 'wanted'} {count}")

    def check() -> None:
        if own.name not in _claims(own):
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
    while others := {name: text for name, text in _claims(own).items() if name != own.name}:
        if not last_change:
            log.info("Another job has used %s. Waiting to see whether it still runs.", own.parent)
        for name, text in others.items():
            before, since = last_change.setdefault(name, (text, time.monotonic()))
            if text != before:
                if text.startswith("held") or name < own.name:
                    raise _Taken(refusal)
                last_change[name] = text, time.monotonic()
            elif time.monotonic() - since > SECONDS_TO_LAPSE:
                (own.parent / name).unlink(missing_ok=True)
        time.sleep(SECONDS_BETWEEN_RENEWALS / 2)


def _claims(own: epath.Path) -> dict[str, str]:
    """Reads every claim to the same lock as `own`."""
    folder, prefix = own.parent, own.name.rpartition("-")[0]
    storage.forget_listings(folder)
    claims = {}
    with contextlib.suppress(FileNotFoundError):
        for path in folder.iterdir():
            if path.name.startswith(prefix):
                with contextlib.suppress(FileNotFoundError):
                    claims[path.name] = path.read_text()
    return claims
