"""The loss is optax's, however it is cut into pieces."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from relpos_jax.model import cross_entropy, loss
from tests.helpers import assert_close, normal, random_tokens


def by_optax(readout, targets, weights):
    logits = readout.x.astype(jnp.float32) @ readout.unembedding.T + (0 if readout.bias is None else readout.bias)
    return (weights * optax.softmax_cross_entropy_with_integer_labels(logits, targets)).sum()


def with_gradient(function, readout, *arrays):
    """The loss is scaled, so that the gradient must follow what comes from above."""
    return jax.jit(jax.value_and_grad(lambda readout: 3 * function(readout, *arrays)))(readout)


@pytest.mark.parametrize(("most_logits", "has_bias", "devices"), [(10**6, True, 1), (40, True, 1), (20, False, 2)])
def test_the_weighted_loss_and_its_gradient_are_those_of_optax(monkeypatch, most_logits, has_bias, devices):
    monkeypatch.setattr(loss, "MOST_LOGITS", most_logits)
    x, unembedding, bias, weights = normal(0, (4, 13, 4), (11, 4), (11,), (4, 13))
    inputs = loss.Readout(x, unembedding, bias if has_bias else None), random_tokens(4, 13), np.maximum(weights, 0) / 9
    expected = with_gradient(by_optax, *inputs)
    with jax.set_mesh(Mesh(jax.devices()[:devices], ("data",))):
        assert_close(with_gradient(loss.Readout.weighted_loss, *inputs), expected, 1e-5)


def test_a_target_outside_the_vocabulary_gives_nan_unless_it_has_no_weight():
    readout, targets = loss.Readout(*normal(0, (1, 2, 4), (11, 4)), None), np.array([[3, 11]])
    assert np.isnan(readout.weighted_loss(targets, np.float32([[1, 1]])))
    found = with_gradient(loss.Readout.weighted_loss, readout, targets, np.float32([[1, 0]]))
    assert_close(found, with_gradient(by_optax, readout, targets % 11, np.float32([[1, 0]])), 1e-5)


def test_in_bfloat16_the_logits_are_not_rounded():
    """Like Pythia's, they share a part of about 1,000, next to which bfloat16 has steps of 4 or 8."""
    x, unembedding = (jnp.asarray(each, jnp.bfloat16) for each in normal(0, (2, 13, 4), (11, 4)))
    readout = loss.Readout(x.at[..., 0].set(32), unembedding.at[:, 0].set(32).astype(jnp.float32), None)
    inputs = readout, random_tokens(2, 13), np.full((2, 13), 1 / 26, np.float32)
    assert_close(loss.Readout.weighted_loss(*inputs), by_optax(*inputs), 3e-4)


def test_in_training_each_logit_is_made_once_and_devices_exchange_the_gradient_once(monkeypatch):
    monkeypatch.setattr(loss, "MOST_LOGITS", 20)
    mesh = Mesh(jax.devices()[:2], ("data",))
    x, unembedding, weights = normal(0, (4, 16, 4), (11, 4), (4, 16))
    x, targets, weights = jax.device_put((x, random_tokens(4, 16), weights), NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.value_and_grad(loss.Readout.weighted_loss))
        traced = gradient.trace(loss.Readout(x, unembedding, None), targets, weights)
        lines = traced.lower().compile().as_text().splitlines()
    assert str(traced.jaxpr).count("dot_general") == 3
    exchanges = [line for line in lines if " all-reduce(" in line and "[11,4]" in line]
    assert len(exchanges) == 1 and lines.index(exchanges[0]) > next(i for i, x in enumerate(lines) if "ENTRY" in x)


@pytest.mark.parametrize("shift", [0, -1e4, 1e4])
def test_one_pass_finds_the_peak_and_the_total_that_two_do(shift):
    (logits,) = normal(0, (2, 3, 5000))
    logits = 9 * logits + np.float32(shift)
    logits[0, 0, :-1], logits[0, 1, 7:99] = -np.inf, -np.inf
    peak, total = jax.jit(cross_entropy.peak_and_total_in_one_pass)(logits)
    np.testing.assert_array_equal(peak, logits.max(-1))
    np.testing.assert_allclose(total, np.exp(np.float64(logits) - np.array(peak)[..., None]).sum(-1), rtol=1e-5)


def test_the_loss_in_chunks_is_the_loss_at_once(monkeypatch):
    head, targets = loss.Readout(*normal(0, (2, 13, 4), (11, 4), (11,))), random_tokens(2, 13)

    def predicted():
        return head.losses(targets), jax.jit(jax.grad(lambda head: head.losses(targets).nats.std()))(head)

    expected = predicted()
    monkeypatch.setattr(loss, "MOST_LOGITS", 70)
    assert_close(predicted(), expected, 1e-5)


def test_of_equal_logits_only_the_first_is_the_models_choice():
    logits = np.random.default_rng(0).integers(0, 3, (4, 50, 5)).astype(np.float32)
    head = loss.Readout(logits, np.eye(5, dtype=np.float32), None)
    for target in range(5):
        np.testing.assert_array_equal(head.losses(np.full((4, 50), target)).correct, logits.argmax(-1) == target)


@pytest.mark.parametrize("in_training", [False, True])
def test_the_loss_never_holds_all_the_logits(in_training):
    def total(head, targets):
        return head.weighted_loss(targets, targets + 1.0) if in_training else head.losses(targets).nats.sum()

    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((1, 16_384, 8), (50_000, 8))]
    gradient = jax.jit(jax.grad(total))
    compiled = gradient.lower(loss.Readout(*shapes, None), np.zeros((1, 16_384), np.int32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16_384 * 50_000 * 4 / 4
