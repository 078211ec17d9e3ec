"""Saves and restores Orbax checkpoints with checksums, because Orbax restores a flipped bit without complaint.

checkpoints/<step>/, format 2, holds:

    weights/    an array for each parameter, named by its path: params.layer_0.query.kernel
    training/   the same for the optimizer's state, the memory, the dropout key and the step, which
                is also the position in the data. Arrays with no elements are left out.
    manifest/   JSON: format_version, step, each array's shape, dtype and checksum, and its own digest
"""

import contextlib
import functools
import logging
import math
import re
import shutil
import threading
import traceback
from collections.abc import Iterator, Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from jax.tree_util import KeyPath
from jaxtyping import Array, PyTree

from relpos_jax import distributed, legacy, sharding, storage
from relpos_jax.errors import DivergedError, RelposError
from relpos_jax.runtime import is_out_of_memory, leaving_logging_alone

with leaving_logging_alone():
    import orbax.checkpoint as ocp
    from orbax.checkpoint.experimental.v1.options import SerializationStatusCallback, TransferPriority
    from orbax.checkpoint.type_handlers import ArrayHandler, create_type_handler_registry

log = logging.getLogger(__name__)

FORMAT_VERSION = 2

Tree = TypeVar("Tree")
Leaf = TypeVar("Leaf")
_Read = dict[str, tuple[dict[str, Any], Array]]  # This maps a name to the manifest's record and the array.

# A host copies a state of up to this size at once. A larger one goes in batches, while training waits.
_GB_ON_THE_HOST = 16

# TensorStore, which reads the arrays, has its own credentials and connections. It names a failure by one of these.
_NO_ACCESS = re.compile("PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|ABORTED")

# Orbax numbers its saves with one counter for the process, so those of runs in several threads must not overlap.
_ONE_SAVE = threading.Lock()


class _Damaged(RelposError):
    """A checkpoint is not as it was written. `fault` says how."""

    def __init__(self, path: epath.Path, fault: str) -> None:
        super().__init__(f"Checkpoint {path.name} in {path.parent} cannot be used: {fault}.")
        self.fault = fault


def saved_steps(folder: epath.Path) -> list[int]:
    """Lists the steps whose saves were finished, newest first."""
    paths = list(folder.iterdir()) if folder.exists() else []
    return sorted((int(path.name) for path in paths if path.name.isdecimal() and _is_finished(path)), reverse=True)


def _is_finished(path: epath.Path) -> bool:
    """On a disk a save gets its name when it is done. In a bucket Orbax writes in place, and marks it last."""
    return storage.is_local(path) or any(each.name == "commit_success.txt" for each in path.iterdir())


def digest_of_weights(folder: epath.Path, step: int) -> str:
    return storage.digest(_items(_read_manifest(folder / str(step))["arrays"])["weights"])


def restore(folder: epath.Path, step: int, shapes: Tree) -> Tree:
    """Returns a step's arrays in the form of `shapes`. It raises on every host if any finds damage."""
    path, fault = folder / str(step), None
    with distributed.failing_together():
        try:
            found = _read_or_blame_the_storage(path, _by_name(shapes))
        except _Damaged as damage:
            fault = damage.fault
    for each in filter(None, distributed.gather(fault)):
        raise _Damaged(path, each)

    for name, (record, x) in found.items():
        if describe(x) != record:
            raise _Damaged(path, f"{name} fails its checksum")
    return jax.tree.map_with_path(lambda at, x: found[_name(at)][1] if x.size else sharding.zeros(x), shapes)


def restore_newest(folder: epath.Path, shapes: Tree, *, repair: bool) -> tuple[int, Tree | None]:
    """Returns the step and arrays of the newest whole checkpoint, or else 0 and None.

    With `repair`, damaged newer ones are moved aside, since they would block later saves. If several
    exist and none is whole, the cause is unlikely to be in them, so nothing is moved.
    """
    found: tuple[int, Tree | None] = 0, None
    faults = {}
    for step in distributed.on_leader(lambda: saved_steps(folder)):
        try:
            found = step, restore(folder, step, shapes)
            break
        except _Damaged as damage:
            faults[step] = damage.fault
    may_start_again = repair and len(faults) == 1
    if faults and found[1] is None and not may_start_again:
        causes = "; ".join(f"step {step}: {fault}" for step, fault in faults.items())
        raise RelposError(f"Every checkpoint in {folder} is damaged, and all were left as they are ({causes}).")
    for step, cause in faults.items():
        if repair:
            cause += f". It was moved to {_move_aside(folder / str(step))}"
        log.warning("Checkpoint %d is damaged: %s. Going back to step %d.", step, cause, found[0])
    return found


class _Manager(ocp.CheckpointManager):
    def reached_preemption(self, step: int) -> bool:
        """XLA tells only one caller of a preemption, and that must be `distributed.Stop`."""
        return False


class Writer(ocp.checkpoint_managers.PreservationPolicy):
    """Saves in the background. Leaving the `with` block waits for the last save, and raises if it failed."""

    def __init__(self, folder: epath.Path, keep: int, shapes: PyTree[jax.ShapeDtypeStruct]) -> None:
        self._folder, self._shapes, self._keep = folder, shapes, keep
        self._also_keep: int | None = None
        self._has_read_back = bool(distributed.on_leader(lambda: saved_steps(folder)))
        self._bytes_needed = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(shapes))
        self._is_large = sum(map(_bytes_on_this_host, jax.tree.leaves(shapes))) > _GB_ON_THE_HOST * 1e9
        handlers = {item: _handler(self._is_large) for item in ("weights", "training")}
        options = ocp.CheckpointManagerOptions(preservation_policy=self, cleanup_tmp_directories=True)
        with self._explaining():
            self._manager = _Manager(
                folder, options=options, item_handlers=handlers | {"manifest": ocp.JsonCheckpointHandler()}
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._explaining():
            self._manager.close()

    def save(self, step: int, state: PyTree[Array], also_keep: int | None = None) -> None:
        """Saves a step. Older checkpoints are deleted once this one is whole, except for the step `also_keep`."""
        self._also_keep = also_keep
        arrays = _by_name(state)
        records = jax.tree.map(describe, arrays)
        manifest = {"format_version": FORMAT_VERSION, "step": step, "arrays": records}
        for name, facts in records.items():
            if not facts["finite"]:
                raise DivergedError(f"Training diverged: {name} is not finite at step {step}, and was not saved.")
        items = {name: ocp.args.PyTreeSave(x) for name, x in _items(arrays).items()}
        signed = ocp.args.JsonSave({**manifest, "digest": storage.digest(manifest)})
        with self._explaining(), _ONE_SAVE:
            self._manager.wait_until_finished()
            self._manager.save(step, args=ocp.args.Composite(**items, manifest=signed), force=True)
            # Batches are read from the devices in the background, and the next step would donate their buffers.
            if self._is_large or not self._has_read_back or threading.current_thread() is not threading.main_thread():
                self._manager.wait_until_finished()
        if not self._has_read_back:
            self._read_back(step)

    def should_preserve(self, checkpoints: Sequence[Any], *, context: object) -> list[bool]:
        """Tells Orbax which checkpoints to keep."""
        steps = [each.step for each in checkpoints]
        return [step == self._also_keep or step in sorted(steps)[-self._keep :] for step in steps]

    def _read_back(self, step: int) -> None:
        """Reads a run's first checkpoint, so that a place where none can be read is found out now, not at the end."""
        self._has_read_back = True
        try:
            restore(self._folder, step, self._shapes)
        except _Damaged as damage:
            raise RelposError(
                f"The first checkpoint, in {self._folder}, was saved but does not read back: {damage.fault}. "
                "No later one would, so training stops. Try a workdir with a plainer name, or on another disk."
            ) from None
        except jax.errors.JaxRuntimeError as error:
            if not is_out_of_memory(error):
                raise
            log.warning("The first checkpoint was not read back, because the devices have no room for a copy.")

    def check(self) -> None:
        """Raises if a save in the background has failed."""
        with self._explaining():
            self._manager.check_for_errors()

    @contextlib.contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax and TensorStore report a failed write as any of several types.
            # TensorStore gives no error number, so the disk is asked. A checkpoint's small files take about 256 KiB.
            free = shutil.disk_usage(self._folder.parent).free if storage.is_local(self._folder) else np.inf
            is_full = free < self._bytes_needed + 2**18
            cause = "the disk is full (no space left on the device)" if is_full else _first_line(error)
            raise RelposError(
                f"Could not save a checkpoint in {self._folder}: {cause}. The earlier ones are whole."
            ) from error


def _bytes_on_this_host(x: jax.ShapeDtypeStruct) -> int:
    in_its_shards = math.prod(x.sharding.shard_shape(x.shape)) * len(x.sharding.addressable_devices)
    return min(x.size, in_its_shards) * x.dtype.itemsize


class _Deferred(SerializationStatusCallback):
    def key_priority(self, _: object) -> TransferPriority:
        """Orbax keeps to its limit only for arrays whose copy is deferred."""
        return TransferPriority.ASYNCHRONOUS_DEPRIORITIZED


def _handler(in_batches: bool) -> ocp.CheckpointHandler:
    """Pinned memory is too scarce for a whole state. Batches need it, since JAX keeps any other copy with its array."""
    if not in_batches:
        return ocp.PyTreeCheckpointHandler(enable_pinned_host_transfer=False)
    deferred = create_type_handler_registry((jax.Array, ArrayHandler(callback=_Deferred())))
    return ocp.PyTreeCheckpointHandler(
        enable_pinned_host_transfer=True,
        save_device_host_concurrent_gb=_GB_ON_THE_HOST / 8,
        type_handler_registry=deferred,
    )


def _read_or_blame_the_storage(path: epath.Path, shapes: dict[str, jax.ShapeDtypeStruct]) -> _Read:
    """A refusal or an outage must not pass for damage, or an older step would silently be used.

    Orbax reports both in many ways, and some as a missing file. So a checkpoint counts as damaged only if each of
    its files can be opened, and it then fails a second time.
    """
    with contextlib.suppress(_Damaged):
        return _read_arrays(path, shapes)
    try:
        storage.check_access(path)
        return _read_arrays(path, shapes)
    except OSError as error:
        cause = _first_line(error)
    except _Damaged as damage:
        if not _NO_ACCESS.search("".join(traceback.format_exception(damage))):
            raise
        cause = damage.fault
    raise RelposError(f"The storage did not let {path} be read. Nothing was moved, and no older step was used: {cause}")


def _read_manifest(path: epath.Path) -> dict[str, Any]:
    storage.forget_listings(path)
    try:
        manifest = ocp.JsonCheckpointHandler().restore(path / "manifest")
        is_whole = manifest.pop("digest") == storage.digest(manifest) and manifest["step"] == int(path.name)
    except Exception as error:
        raise _Damaged(path, f"its manifest is unreadable ({_first_line(error)})") from error
    if not is_whole:
        raise _Damaged(path, "its manifest fails its checksum")
    storage.check_version(manifest, FORMAT_VERSION, path)
    return manifest


def _read_arrays(path: epath.Path, shapes: dict[str, jax.ShapeDtypeStruct]) -> _Read:
    """Orbax's handler is called directly. Its manager ends on a barrier that a host with a bad shard never reaches."""
    manifest = _read_manifest(path)
    stored_as = {name: legacy.name_in_checkpoint(name, manifest["format_version"]) for name in shapes}
    items = _items({stored_as[name]: x for name, x in shapes.items()})
    wanted = {stored_as[name]: f"{x.dtype}{list(x.shape)}" for name, x in shapes.items()}
    parts = [part for item, part in _items(manifest["arrays"]).items() if item in items]
    stored = {name: f"{x['dtype']}{x['shape']}" for part in parts for name, x in part.items()}
    for name, _ in sorted(wanted.items() ^ stored.items()):
        raise RelposError(
            f"{path} is of another model or optimizer: {name} is {stored.get(name, 'absent')} there, and "
            f"{wanted.get(name, 'absent')} now. Nothing was changed. Undo the edit, or use another workdir."
        )
    arrays: dict[str, Array] = {}
    try:
        for item, part in items.items():
            handler = ocp.StandardCheckpointHandler(restore_concurrent_gb=_GB_ON_THE_HOST)
            arrays |= handler.restore(path / item, args=ocp.args.StandardRestore(part))
    except (MemoryError, jax.errors.JaxRuntimeError):
        raise  # These say nothing about the checkpoint.
    except Exception as error:
        raise _Damaged(path, f"it is unreadable ({_first_line(error)})") from error
    # A step gives up its state's buffers, so no two arrays may share one.
    copies = {name: arrays[old].copy() for name, old in stored_as.items() if old != name and old in shapes}
    return {name: (manifest["arrays"][old], copies.get(name, arrays[old])) for name, old in stored_as.items()}


def _move_aside(path: epath.Path) -> str:
    return distributed.on_leader(lambda: str(storage.move_aside(path, path.parent.parent / "damaged")))


def _name(path: KeyPath) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _by_name(tree: PyTree) -> dict[str, PyTree]:
    return {_name(path): x for path, x in jax.tree.leaves_with_path(tree) if x.size}


def _items(arrays: dict[str, Leaf]) -> dict[str, dict[str, Leaf]]:
    items: dict[str, dict[str, Leaf]] = {}
    for name, x in arrays.items():
        items.setdefault("weights" if name.startswith("params.") else "training", {})[name] = x
    return items


def _first_line(error: BaseException) -> str:
    return (str(error) or type(error).__name__).splitlines()[0][:600]


def describe(x: Array) -> dict[str, Any]:
    """Waits for the checksum, since XLA's CPU runtime can deadlock with dozens of sharded sums in flight.

    The checksum is computed where the array is, and is the same under any sharding.
    """
    checksum, finite = jax.device_get(_compiled_checksum(x.shape, x.dtype, x.sharding)(x))
    return {"shape": list(x.shape), "dtype": str(x.dtype), "checksum": int(checksum), "finite": bool(finite)}


@functools.lru_cache(maxsize=256)
def _compiled_checksum(shape: tuple[int, ...], dtype: np.dtype, placed: jax.sharding.Sharding) -> jax.stages.Compiled:
    """Keeps each program when a job clears JAX's caches, since none of a user's code is in it."""
    return jax.jit(_checksum).lower(jax.ShapeDtypeStruct(shape, dtype, sharding=placed)).compile()


def _checksum(x: Array) -> tuple[Array, Array]:
    """Sums a bijective mix of each element's bits and index, modulo 2^32, so that one changed element always shows."""
    bits = x if x.dtype == bool else jax.lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
    index = jnp.zeros(x.shape, jnp.uint32)
    for axis, size in enumerate(x.shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, x.shape, axis)
    mixed = (bits.astype(jnp.uint32) + index * np.uint32(0x9E3779B9)) * np.uint32(0x85EBCA6B)
    return (mixed ^ (mixed >> 15)).sum(dtype=jnp.uint32), jnp.isfinite(x).all()
