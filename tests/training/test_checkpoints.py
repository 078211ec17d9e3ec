"""What a save copies to the host, and what a restore refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from orbax.checkpoint._src.serialization import replica_slices

import relpos_jax as rp
from relpos_jax import storage
from relpos_jax.runs import checkpoints
from tests.jobs import contents


def state_of(count, size=1000):
    return {part: {str(i): jnp.full(size, i, jnp.float32) for i in range(count)} for part in ("params", "optimizer")}


def shapes_of(state):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), state)


@pytest.mark.parametrize("part", ["params", "optimizer"])
@pytest.mark.parametrize("edited", [state_of(1), state_of(3), state_of(2, size=9)], ids=["fewer", "more", "resized"])
def test_a_whole_checkpoint_that_no_longer_fits_is_refused_and_left_as_it_is(tmp_path, part, edited):
    folder, state = storage.resolve(tmp_path / "checkpoints"), state_of(2) | {"step": jnp.int32(1)}
    with checkpoints.Writer(folder, 2, shapes_of(state)) as writer:
        writer.save(1, state)
    before = contents(tmp_path)
    with pytest.raises(rp.RelposError, match=f"of another model or optimizer: {part}"):
        checkpoints.restore_newest(folder, shapes_of(state | {part: edited[part]}), repair=True)
    assert contents(tmp_path) == before


def test_a_large_state_is_copied_in_batches_and_all_of_it_before_a_step_may_donate_it(tmp_path, monkeypatch):
    copied, transfer = [], replica_slices.transfer_arrays_to_host

    def counted(arrays, *others, **options):
        copied.append(sum(x.nbytes for x in arrays))
        return transfer(arrays, *others, **options)

    monkeypatch.setattr(replica_slices, "transfer_arrays_to_host", counted)
    monkeypatch.setattr(checkpoints, "_GB_ON_THE_HOST", 72_000 / 1e9)
    with checkpoints.Writer(folder := storage.resolve(tmp_path), 2, shapes_of(state_of(10))) as writer:
        for step in (1, 2):  # The first is read back, and so is waited for anyway.
            writer.save(step, state := state_of(10))
            assert sum(copied) == step * 80_000 and max(copied) <= 72_000 / 8
            jax.tree.map(lambda x: x.delete(), state)
    np.testing.assert_equal(jax.device_get(checkpoints.restore(folder, 2, shapes_of(state_of(10)))), state_of(10))
