"""Orbax checkpoints with checksums, because Orbax restores a flipped bit without complaint.

checkpoints/<step>/, format 1, holds:

    weights/    an array for each parameter, named by its path: params.layer_0.query.kernel
    training/   the same for Adam's moments, the memory, the dropout key and the step, which is
                also the position in the data. Arrays with no elements are left out.
    manifest/   JSON: format_version, step, each array's shape, dtype and checksum, and its own digest
"""

import contextlib
import functools
import hashlib
import itertools
import json
import logging
import threading
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from relpos_jax import mesh as meshes
from relpos_jax import storage
from relpos_jax.errors import DivergedError, RelposError
from relpos_jax.training import checksums, hosts

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

# Orbax numbers its saves with one counter for the process, so those of runs in several threads must not overlap.
_ONE_SAVE = threading.Lock()


def saved_steps(folder: epath.Path) -> list[int]:
    """Newest first."""
    names = [path.name for path in folder.iterdir()] if folder.exists() else []
    return sorted((int(name) for name in names if name.isdecimal()), reverse=True)


def restore_newest(folder: epath.Path, shapes: Any, *, repair: bool) -> tuple[int, Any] | None:
    """The step and arrays of the newest whole checkpoint, in the form of `shapes`, a part of a `TrainState`.

    With `repair`, damaged newer ones are moved aside, since they would block later saves. If several
    exist and none is whole, the cause is unlikely to be in them, so nothing is moved.
    """
    found, faults = None, {}
    for step in hosts.on_leader(lambda: saved_steps(folder)):
        restored, fault = _restore(folder / str(step), shapes)
        if fault is None:
            found = step, restored
            break
        faults[step] = fault
    if found is None and len(faults) > int(repair):
        causes = "; ".join(f"step {step}: {fault}" for step, fault in faults.items())
        raise RelposError(f"Every checkpoint in {folder} is damaged, and all were left as they are ({causes}).")
    for step, fault in faults.items():
        if repair:
            fault += f". It was moved to {hosts.on_leader(functools.partial(_move_aside, folder, step))}"
        log.warning("Checkpoint %d is damaged: %s. Going back to step %d.", step, fault, found[0] if found else 0)
    return found


class Writer:
    """Saves in the background. Leaving the `with` block waits for the last save, and raises if it failed."""

    def __init__(self, folder: epath.Path, keep: int) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        with self._explaining():
            self._manager = ocp.CheckpointManager(folder, options=options)

    def __enter__(self) -> "Writer":
        return self

    def __exit__(self, *_: Any) -> None:
        with self._explaining():
            self._manager.close()

    def save(self, step: int, state: Any) -> None:
        arrays = _by_name(state)
        described = checksums.describe(arrays)
        manifest = {"format_version": FORMAT_VERSION, "step": step, "arrays": described}
        if broken := [name for name, facts in described.items() if not facts["finite"]]:
            raise DivergedError(f"Training diverged: {broken[0]} is not finite at step {step}, and was not saved.")
        items = {name: ocp.args.StandardSave(each) for name, each in _items(arrays).items()}
        with self._explaining(), _ONE_SAVE:
            self._manager.wait_until_finished()
            args = ocp.args.Composite(**items, manifest=ocp.args.JsonSave(manifest | {"digest": _digest(manifest)}))
            self._manager.save(step, args=args, force=True)
            if threading.current_thread() is not threading.main_thread():
                self._manager.wait_until_finished()

    def check(self) -> None:
        """Raises if a save in the background has failed."""
        with self._explaining():
            self._manager.check_for_errors()

    def reached_preemption(self, step: int) -> bool:
        """Whether any host of a distributed job was signalled, and this is the step at which all stop."""
        return jax.distributed.is_initialized() and self._manager.reached_preemption(step)

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore report a failed write as any of several types.
            full = any(words in str(error) for words in ("No space left", "ENOSPC", "quota exceeded"))
            cause = "the disk is full (no space left on the device)" if full else _first_line(error)
            raise RelposError(
                f"Could not save a checkpoint in {self._folder}: {cause}. The earlier ones are whole."
            ) from error


def _restore(path: epath.Path, shapes: Any) -> tuple[Any, str | None]:
    """The arrays, or what is wrong with them. Orbax's handler is called directly, because its manager
    ends on a barrier that a host with a damaged shard would never reach."""
    wanted: dict[str, Any] = _by_name(shapes)
    arrays: dict[str, Any] = {}
    manifest: dict[str, Any] = {}

    def read() -> str | None:
        try:
            manifest.update(ocp.JsonCheckpointHandler().restore(path / "manifest"))
            if manifest.pop("digest") != _digest(manifest) or manifest["step"] != int(path.name):
                return "its manifest fails its checksum"
        except Exception as error:
            return f"its manifest is unreadable ({_first_line(error)})"
        storage.check_version(manifest, FORMAT_VERSION, path)
        for name, x in wanted.items():
            stored = manifest["arrays"].get(name, {})
            if (stored.get("shape"), stored.get("dtype")) != (list(x.shape), str(x.dtype)):
                raise RelposError(f"{path} is of another model: it has no {name} of {x.dtype}{list(x.shape)}.")
        try:
            for name, each in _items(wanted).items():
                arrays.update(ocp.StandardCheckpointHandler().restore(path / name, args=ocp.args.StandardRestore(each)))
        except (MemoryError, PermissionError, jax.errors.JaxRuntimeError):
            raise  # These say nothing about the checkpoint.
        except Exception as error:
            return f"it is unreadable ({_first_line(error)})"
        return None

    if faults := [fault for fault in hosts.on_every_host(read) if fault]:
        return None, faults[0]
    for name, facts in checksums.describe(arrays).items():
        if facts != manifest["arrays"][name]:
            return None, f"{name} fails its checksum"

    def pick(path: tuple[Any, ...], x: Any) -> Any:
        return arrays[_name(path)] if x.size else meshes.from_host(x.sharding, np.zeros(x.shape, x.dtype))

    return jax.tree.map_with_path(pick, shapes), None


def _move_aside(folder: epath.Path, step: int) -> str:
    places = (folder.parent / "damaged" / f"{step}-{attempt}" for attempt in itertools.count(1))
    place = next(place for place in places if not place.exists())
    place.parent.mkdir(exist_ok=True)
    (folder / str(step)).rename(place)
    return str(place)


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _by_name(tree: Any) -> dict[str, Any]:
    return {_name(path): x for path, x in jax.tree.leaves_with_path(tree) if x.size}


def _items(arrays: dict[str, Any]) -> dict[str, dict[str, Any]]:
    items: dict[str, dict[str, Any]] = {}
    for name, x in arrays.items():
        items.setdefault("weights" if name.startswith("params.") else "training", {})[name] = x
    return items


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _first_line(error: BaseException) -> str:
    return (str(error) or type(error).__name__).splitlines()[0][:200]
