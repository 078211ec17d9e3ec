"""Runs the conformance check on each kernel that has no verdict, in processes that it may crash."""

import contextlib
import functools
import json
import logging
import os
import signal
import subprocess
import sys

import jax

from relpos_jax import runtime, storage
from relpos_jax.attention import conformance, verdicts
from relpos_jax.attention.cpu import build
from relpos_jax.attention.kernels import Kernel, kernels_of
from relpos_jax.attention.verdicts import Device, Verdict
from relpos_jax.runs import hosts

log = logging.getLogger(__name__)

MOST_SECONDS = 300

# One device, and of its memory only what is needed. On a slice of TPUs, no other host is waited for.
_ALONE = {
    "JAX_CUDA_VISIBLE_DEVICES": "0",
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TPU_PROCESS_BOUNDS": "1,1,1",
    "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1",
    "TPU_VISIBLE_CHIPS": "0",
    "JAX_NUM_CPU_DEVICES": "1",
}

# A process that one of these ends was stopped from outside, which says nothing about the kernel.
_FROM_OUTSIDE = (-signal.SIGINT, -signal.SIGTERM, -signal.SIGKILL)

_found: dict[str, Verdict | None] = {}  # By this process, in case the cache cannot be written.


@functools.cache
def check_accelerator() -> None:
    """Call it before this process opens a device, because a TPU serves one process at a time."""
    if runtime.may_have_an_accelerator() and (device := find_device()) and device.platform != "cpu":
        _check_kernels(device)


def settle(*, check: bool) -> None:
    """Puts in force the verdicts on which all hosts agree, and warns once of the kernels that are ruled out.

    Args:
        check: Check the CPU kernel, if it has no verdict.
    """
    device = Device.local()
    if check and device.platform == "cpu" and build.name_of_build():
        _check_kernels(device)
    own = {each.name: _found.get(each.name) or verdicts.read(each, device) for each in kernels_of(device.platform)}

    everywhere = hosts.gather(own)
    agreed = {name: _worst([each.get(name) for each in everywhere]) for name in own}
    verdicts.adopt(agreed)
    _warn_once(device, tuple(agreed.items()))


def _worst(found: list[Verdict | None]) -> Verdict | None:
    given = [Verdict(*each) for each in found if each is not None]
    failures = [each for each in given if each.fault]
    if failures:
        return failures[0]
    return given[0] if len(given) == len(found) else None


@functools.cache
def _warn_once(device: Device, agreed: tuple[tuple[str, Verdict | None], ...]) -> None:
    reasons = []
    for kernel, (_, verdict) in zip(kernels_of(device.platform), agreed, strict=True):
        if verdict and verdict.fault:
            record = verdicts.path(kernel, device)
            reasons.append(f"{kernel.name} failed its check: {verdict.fault}. To check it again, delete {record}.")
        elif kernel.stands_in_for or verdict or device.platform == "cpu":
            continue
        elif not kernel.is_installed:
            reasons.append(f"{kernel.name} needs relpos_jax's extra {kernel.platform!r}.")
        else:
            reasons.append(f"{kernel.name} has not been checked. Run `relpos bench` while the device is free.")
    if reasons:
        log.warning("Where no other kernel serves, attention runs in pure JAX, which is slower. %s", " ".join(reasons))


def _check_kernels(device: Device) -> None:
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Jobs that start together wait for one check.
            stack.enter_context(storage.lock(storage.cache_folder("verdicts") / ".lock"))
        for kernel in kernels_of(device.platform):
            if kernel.name not in _found and is_worth_checking(kernel):
                _found[kernel.name] = verdicts.read(kernel, device) or check_and_keep(kernel, device)


def is_worth_checking(kernel: Kernel) -> bool:
    if kernel.stands_in_for is None:
        return kernel.is_installed
    first = _found.get(kernel.stands_in_for)
    return kernel.is_installed and first is not None and first.fault is not None


def check_and_keep(kernel: Kernel, device: Device, seconds: float = MOST_SECONDS) -> Verdict | None:
    log.info("Checking the kernel %s on %s. This happens once for each set of versions.", kernel.name, device.kind)
    verdict = _found[kernel.name] = run_check(kernel.name, device, seconds)
    if verdict is not None:
        with contextlib.suppress(OSError):
            verdicts.write(kernel, device, verdict)
    return verdict


def run_check(name: str, device: Device, seconds: float = MOST_SECONDS) -> Verdict | None:
    """Of a kernel or a backend. None says that the check could not be made."""
    status, lines, last_words = _in_a_new_process(name, seconds)
    if conformance.STARTED not in lines or json.dumps(device) not in lines or status in _FROM_OUTSIDE:
        log.info("%s could not be checked. %s", name, last_words)
        return None
    if status is None:
        return Verdict(f"it did not finish in {seconds:.0f} seconds") if seconds >= MOST_SECONDS else None
    if status != 0:
        ending = signal.Signals(-status).name if status < 0 else f"status {status}"
        return Verdict(f"it crashed with {ending}" + (f" ({last_words})" if last_words else ""))
    verdict = json.loads(lines[-1])
    return verdict and Verdict(*verdict)


def find_device() -> Device | None:
    """What a new process gets, if it can open a device at all."""
    status, lines, _ = _in_a_new_process("device", MOST_SECONDS)
    return Device(*json.loads(lines[-1])) if status == 0 else None


def _in_a_new_process(argument: str, seconds: float) -> tuple[int | None, list[str], str]:
    """The status, which is None if time ran out, the lines printed, and the last line of any errors."""
    env = {key: value for key, value in os.environ.items() if not key.startswith("MEGASCALE_")} | _ALONE
    env["JAX_PLATFORMS"] = jax.config.values["jax_platforms"] or ""
    env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    command = [sys.executable, "-P", "-m", conformance.__name__, argument]
    done: subprocess.CompletedProcess[bytes] | subprocess.TimeoutExpired
    try:
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired as timeout:
        done = timeout
    out, errors = ((each or b"").decode(errors="replace").splitlines() for each in (done.stdout, done.stderr))
    return getattr(done, "returncode", None), out, "".join(errors[-1:])[:600]
