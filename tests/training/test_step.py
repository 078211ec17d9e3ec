import dataclasses

import jax
import numpy as np
import optax
import pytest

import relpos_jax as rp
from relpos_jax import distributed
from relpos_jax.config.schema import RunConfig, TrainConfig
from relpos_jax.data.batch import Batch
from relpos_jax.model import activations, cross_entropy, norm
from relpos_jax.runs import checkpoints
from relpos_jax.training.optimizer import Optimizer, learning_rate
from relpos_jax.training.state import TrainState, state_shapes
from relpos_jax.training.step import Steps, loss_and_gradient, step_function, trace_step
from tests.helpers import assert_close, normal, random_tokens, tiny_model


def test_a_step_over_several_segments_is_optax_on_the_gradient_of_the_whole_scan():
    model, variables = tiny_model(rp.TransformerXL(), memory_length=4, num_layers=1)
    params, memory, tokens = variables["params"], model.init_memory(2), random_tokens(2, 13)
    batch, key = Batch(tokens[:, :-1], tokens[:, 1:], 0 * tokens[:, 1:], tokens[:, 1:] > 2), jax.random.key(0)

    def loss(params):
        logits, _ = rp.scan_segments(model, {"params": params}, batch.inputs, memory, 4)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets).mean(where=batch.scored)

    value, gradient = jax.jit(jax.value_and_grad(loss))(params)
    found = jax.jit(loss_and_gradient, static_argnums=(0, 1))(model, 4, params, memory, batch, key)
    assert_close(found[:2], (value, gradient), 1e-5)

    decays = {name: jax.tree.map(lambda x, n=name: "layer" in n and x.ndim > 1, each) for name, each in params.items()}
    adamw = optax.chain(optax.clip_by_global_norm(0.25), optax.adamw(0.01, 0.9, 0.99, weight_decay=0.1, mask=decays))
    expected = jax.jit(lambda g: optax.apply_updates(params, adamw.update(g, adamw.init(params), params)[0]))(found[1])
    train = TrainConfig(weight_decay=0.1, clip_norm=0.25, batch_size=2, segment_length=4, segments_per_step=3)
    config, ours, mesh = RunConfig(model=model.config, train=train), Optimizer.of(train), distributed.one_device()
    state = TrainState(np.int32(0), params, ours.init(model.config, params, 0.01), memory, jax.random.key_data(key))
    state, _ = step_function(config, mesh)(state, Steps.of(1, 2, mesh, [batch], [0.01]))
    assert_close(state.params, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2)])
def test_the_forms_that_only_a_gpu_takes_give_the_same_step(monkeypatch, dtype, tolerance):
    model, variables = tiny_model(rp.RoPE(), num_layers=1, activation="gelu", dtype=dtype)
    tokens = random_tokens(2, 9)
    batch = Batch(tokens[:, :-1], tokens[:, 1:], 0 * tokens[:, 1:], tokens[:, 1:] > 2)

    def totals():
        step = jax.jit(lambda *inputs: loss_and_gradient(model, 8, *inputs)[:2])
        return step(variables["params"], model.init_memory(2), batch, jax.random.key(0))

    expected = totals()
    for module in (activations, cross_entropy, norm):
        monkeypatch.setattr(module, "platform", lambda: "gpu")
    assert_close(totals(), expected, tolerance)


@pytest.mark.scale
def test_a_steps_memory_is_flat_from_2_to_32_segments_and_its_state_is_donated():
    config, mesh = rp.ModelConfig(memory_length=64), distributed.one_device(jax.devices()[0])

    def analysis(segments):
        run = RunConfig(model=config, train=TrainConfig(batch_size=32, segments_per_step=segments))
        return trace_step(run, mesh).lower().compile().memory_analysis()

    few, many = analysis(2), analysis(32)
    assert many.temp_size_in_bytes <= 1.05 * few.temp_size_in_bytes
    assert many.alias_size_in_bytes >= 0.99 * many.output_size_in_bytes


def test_the_schedule_is_a_warm_up_and_then_optaxs_cosine():
    config = TrainConfig(steps=100, warmup=0.1, learning_rate=1.0)
    expected = [*np.arange(1, 11) / 10, *optax.cosine_decay_schedule(1.0, 90, 0.1)(np.arange(100)).tolist()]
    assert [learning_rate(config, step) for step in range(110)] == pytest.approx(expected, abs=1e-6)
    assert learning_rate(dataclasses.replace(config, steps=2), 0) == 1


def test_the_linear_schedules_are_optaxs():
    def rates(**options):
        config = TrainConfig(steps=100, warmup=0.1, learning_rate=1.0, **options)
        return [learning_rate(config, step) for step in range(10, 110)]

    assert rates(schedule="linear") == pytest.approx(
        optax.linear_schedule(1, 0.1, 90)(np.arange(100)).tolist(), abs=1e-6
    )
    falling = optax.linear_schedule(1, 0, 30, transition_begin=60)
    assert rates(schedule="wsd", decay=0.3, final_rate=0) == pytest.approx(falling(np.arange(100)).tolist(), abs=1e-6)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_the_optimizers_state_and_the_memory_are_really_split(optimizer):
    mesh = distributed.make_mesh(distributed.MeshConfig(fsdp=2, tensor=2), 8, 4)
    state = state_shapes(rp.ModelConfig(memory_length=4), Optimizer.of(TrainConfig(optimizer=optimizer)), 8, mesh)
    *_, (_, moment) = optax.tree.get_all_with_path(state.optimizer, "mu")
    layer = moment["layer_0"]
    arrays = (layer["query"]["kernel"], layer["up"]["kernel"], layer["down"]["kernel"], state.memory.inputs)
    assert [x.sharding.shard_shape(x.shape) for x in arrays] == [(32, 32), (32, 128), (128, 32), (2, 4, 4, 64)]


def test_any_flipped_bit_or_swap_changes_a_checksum():
    (x,) = normal(0, (2, 3))
    flips = [x.view(np.uint32) ^ np.uint32(1 << bit) * (np.arange(6).reshape(2, 3) == 4) for bit in range(32)]
    arrays = [x, x[::-1], *(each.view(np.float32) for each in flips)]
    assert len({checkpoints.describe(x)["checksum"] for x in jax.device_put(arrays)}) == 34
