"""Runs stages of work on this machine's device, and reports on them.

Each stage runs in processes of its own, and this one never opens the device. A stage that fails or runs out of
time stops no other. The report is rewritten after each.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from relpos_jax import runtime, storage

Record = dict[str, Any]

# With these, a process takes one chip of a TPU slice, and so waits for no other host.
_ONE_CHIP = {"TPU_PROCESS_BOUNDS": "1,1,1", "TPU_CHIPS_PER_PROCESS_BOUNDS": "1,1,1", "TPU_VISIBLE_CHIPS": "0"}
_ENVIRONMENT = {key: value for key, value in os.environ.items() if not key.startswith("MEGASCALE_")} | _ONE_CHIP


def find_device() -> Record:
    """Returns the device's platform, its kind, and its `runtime`, which names the build of CUDA or libtpu."""
    script = "import jax; x = jax.devices()[0]; print(x.platform, x.device_kind, x.client.platform_version, sep='|')"
    done = subprocess.run([sys.executable, "-c", script], env=_ENVIRONMENT, capture_output=True, text=True, timeout=300)
    if done.returncode:
        sys.exit(f"JAX could not open a device.\n{done.stderr}")
    return dict(zip(("platform", "kind", "runtime"), done.stdout.strip().split("|", 2), strict=True))


class Failure(Exception):
    pass


class Stage:
    """Holds one stage's folder, deadline and part of the report."""

    def __init__(self, device: Record, short: bool, folder: Path, seconds: float) -> None:
        self.is_cpu, self.short, self.folder = device["platform"] == "cpu", short, storage.resolve(folder)
        self._deadline = time.monotonic() + seconds
        self.record: Record = {"commands": []}

    @property
    def seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    @contextlib.contextmanager
    def started(self, words: list[str], **variables: str) -> Iterator[subprocess.Popen[bytes]]:
        """Starts a module and its arguments in a process that does not outlive the block, and records its output."""
        with tempfile.TemporaryFile() as output:
            process = subprocess.Popen(
                [sys.executable, "-m", *words], stdout=output, stderr=output, env=_ENVIRONMENT | variables
            )
            try:
                yield process
            finally:
                process.kill()
                status = process.wait()
                output.seek(0)
                printed = output.read().decode(errors="replace").splitlines()[-120:]
                self.record["commands"].append({"command": words, "status": status, "printed": printed})

    def run(self, words: list[str], **variables: str) -> str:
        """Runs a module to its end, and returns the last line that it printed."""
        with self.started(words, **variables) as process:
            status = process.wait(self.seconds_left)
        last_line = "".join(self.record["commands"][-1]["printed"][-1:])
        if status:
            raise Failure(f"{' '.join(words[:2])} ended with status {status}: {last_line}")
        return last_line


# What a stage does, which returns a summary, and its share of the time that is left. What it does not use goes on.
Work = tuple[Callable[[Stage], str], float]


def attempt(work: Callable[[Stage], str], stage: Stage) -> Record:
    start = time.monotonic()
    try:
        passed, summary = True, work(stage)
    except subprocess.TimeoutExpired:
        passed, summary = False, "It ran out of time."
    except Exception as error:
        passed, summary = False, str(error) if isinstance(error, Failure) else repr(error)
    return {"passed": passed, "seconds": round(time.monotonic() - start), "summary": summary} | stage.record


def run_stages(every: Sequence[Work], report: Record, output: Path, short: bool, seconds: float) -> None:
    """Runs the stages that have not passed in `report`, prints a table, and exits."""
    deadline, device = time.monotonic() + seconds, find_device()
    print(f"Checking {device['kind']}.", flush=True)
    here = {"device": device, "software": runtime.software()}
    if any(report.get(key, value) != value for key, value in here.items()):
        sys.exit(f"{output} was begun on another device or with other libraries. Name another output.")
    report |= here
    stages = report.setdefault("stages", {})
    for work, share in every:
        name = work.__name__.replace("_", " ")
        if stages.get(name, {}).get("passed"):
            continue
        print(f"  {name} ...", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            stages[name] = attempt(work, Stage(device, short, Path(folder), share * (deadline - time.monotonic())))
        storage.write(storage.resolve(output), json.dumps(report, indent=2) + "\n")

    print(f"\n{device['kind']}, jax {report['software']['jax']}")
    for name, stage in stages.items():
        print(f"{name:17}{'passed' if stage['passed'] else 'FAILED'} {stage['seconds']:4} s  {stage['summary'][:200]}")
    print(f"Attach {output} to a report.")
    sys.exit(0 if all(stage["passed"] for stage in stages.values()) else 1)
