"""Any optax optimizer: its updates, its state through a checkpoint, and its place in a study."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict

import relpos_jax as rp
from relpos_jax import options
from relpos_jax.config import identity, parse
from relpos_jax.config.resolve import resolve
from relpos_jax.config.schema import TrainConfig
from relpos_jax.model.weights import initial_weights, weight_roles
from relpos_jax.training.optimizer import Optimizer, check_schedule
from tests.helpers import assert_close, tiny_model
from tests.jobs import losses

SIGN = {"scale": 1.0}


@rp.register_optimizer("signed")
def signed(learning_rate, weight_decay=0.5):
    return optax.chain(
        optax.scale_by_sign(), optax.add_decayed_weights(weight_decay), optax.scale(-learning_rate * SIGN["scale"])
    )


@rp.register_optimizer("noisy")
def noisy(learning_rate):
    """It keeps a random key, and its own copy of the rate."""
    return optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.inject_hyperparams(optax.lion)(learning_rate))


def with_decay(optimizer, rate):
    return optimizer(learning_rate=0.1 * rate, weight_decay=rate)


rp.register_optimizer("injected")(lambda rate: with_decay(optax.inject_hyperparams(optax.adamw), rate))
rp.register_optimizer("lamb")(lambda rate: optax.lamb(rate))
rp.register_optimizer("free")(lambda rate: optax.contrib.schedule_free_adamw(rate))


def two_updates(update, init, params):
    state, gradient = init(params), jax.tree.map(np.sin, params)
    for rate in (0.1, 0.02):
        params, state = update(params, state, gradient, rate)
    return params


def matrices(params):
    return {name: jax.tree.map(lambda x, n=name: "layer" in n and x.ndim > 1, each) for name, each in params.items()}


def muon_on_the_layers(rate):
    on_them = optax.contrib.muon(rate, beta=0.9, weight_decay=0.1, consistent_rms=0.2)
    labels = lambda params: jax.tree.map(str, matrices(params))  # noqa: E731
    return optax.partition({"True": on_them, "False": optax.nadam(rate, 0.9, 0.99)}, labels)


@pytest.mark.parametrize(
    ("settings", "reference"),
    [
        ({"optimizer": {"kind": "muon", "beta": 0.9}, "weight_decay": 0.1}, muon_on_the_layers),
        ({"optimizer": "injected"}, lambda rate: with_decay(optax.adamw, rate)),
        ({"optimizer": {"kind": "sgd", "momentum": 0.9}}, lambda rate: optax.sgd(rate, 0.9)),
        ({"optimizer": "signed"}, signed),
        ({"optimizer": "signed", "weight_decay": 0.2}, lambda rate: signed(rate, 0.2)),
        ({"optimizer": "noisy"}, lambda rate: optax.chain(optax.add_noise(0.01, 0.5, key=0), optax.lion(rate))),
    ],
    ids=lambda value: str(value) if isinstance(value, dict) else "",
)
def test_the_updates_are_optaxs_at_each_steps_rate(settings, reference):
    model, variables = tiny_model(rp.T5(), num_layers=1)
    ours = Optimizer.of(TrainConfig(clip_norm=None, **settings))

    def by_optax(params, state, gradient, rate):
        updates, state = reference(rate).update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    by_ours = jax.jit(lambda params, state, gradient, rate: ours.update(model.config, params, state, gradient, 0, rate))
    found = two_updates(by_ours, jax.jit(lambda params: ours.init(model.config, params, 1.0)), variables["params"])
    assert_close(found, two_updates(jax.jit(by_optax), jax.jit(reference(1.0).init), variables["params"]), 1e-5)


@pytest.mark.parametrize(("kind", "reference"), [("adafactor", optax.adafactor), ("lamb", optax.lamb)])
def test_a_table_that_starts_at_zero_moves_at_the_rate_and_other_weights_as_optax_has_them(kind, reference):
    model, _ = tiny_model(rp.T5(), num_layers=1)
    params = jax.jit(initial_weights, static_argnums=0)(model.config, jax.random.key(0))
    ours, gradient = Optimizer.of(TrainConfig(optimizer=kind, clip_norm=None)), optax.tree.ones_like(params)

    def moved(init, update):
        step = jax.jit(update)
        found, _ = step(*step(params, jax.jit(init)(params)))
        return jax.tree.leaves(optax.tree.sub(found, params))

    def by_optax(params, state):
        updates, state = reference(0.01).update(gradient, state, params)
        return optax.apply_updates(params, updates), state

    found = moved(
        lambda x: ours.init(model.config, x, 0.01), lambda *x: ours.update(model.config, *x, gradient, 0, 0.01)
    )
    starts_at_zero = [not x.any() for x in jax.tree.leaves(params)]
    assert any(starts_at_zero)
    for x, expected, is_zero in zip(found, moved(reference(0.01).init, by_optax), starts_at_zero, strict=True):
        np.testing.assert_allclose(x, -0.02 if is_zero else expected, rtol=1e-3)


@pytest.mark.parametrize("head", ["follows the vocabulary", "fixed", "tied"])
def test_the_output_layer_of_a_users_model_is_no_matrix_and_a_hidden_layer_of_its_width_is(head):
    @rp.register_model(f"with a head that is {head}")
    class Model(nn.Module):
        config: rp.ModelConfig

        def init_memory(self, batch_size):
            return jnp.zeros(batch_size)

        @nn.compact
        def __call__(self, tokens, memory, **_):
            x = nn.Dense(256, name="hidden")((embed := nn.Embed(self.config.vocab_size, 256))(tokens))
            width = 256 if head == "fixed" else self.config.vocab_size
            return embed.attend(x) if head == "tied" else nn.Dense(width, name="head")(x), memory

    roles = flatten_dict(weight_roles(rp.ModelConfig(architecture=f"with a head that is {head}", scheme="none")))
    assert [path for path, role in roles.items() if role.is_matrix] == [("hidden", "kernel")]


def test_steps_at_a_rate_of_0_are_refused_unless_they_have_been_taken():
    extended = TrainConfig(steps=11, schedule_steps=10, final_rate=0)
    with pytest.raises(rp.RelposError, match="schedule_steps = 11"):
        check_schedule(extended, 10)
    check_schedule(extended, 11)
    check_schedule(dataclasses.replace(extended, schedule_steps=11), 10)


@pytest.mark.jobs
@pytest.mark.parametrize("kind", ["adafactor", "noisy"])
def test_the_state_resumes_bit_for_bit_on_a_mesh(tmp_path, settings, kind):
    settings |= {"train.optimizer": kind, "mesh.fsdp": 2, "mesh.tensor": 2, "train.schedule_steps": 6}
    rp.train(tmp_path / "whole", settings)
    rp.train(tmp_path / "halves", settings | {"train.steps": 3})
    rp.train(tmp_path / "halves", {"train.steps": 6})
    assert losses(tmp_path / "halves") == losses(tmp_path / "whole")
    with pytest.raises(rp.RelposError, match=f"holds a run with train.optimizer.kind = {kind}, not sgd"):
        rp.train(tmp_path / "halves", {"train.optimizer": "sgd"})


@pytest.mark.jobs
def test_a_study_varies_it_and_retrains_only_the_one_that_was_edited(tmp_path, settings, monkeypatch):
    settings |= {"study.grid": {"train.optimizer": ["adamw", "signed"]}}
    adamw, before = (row["value"] for row in rp.run_study(tmp_path, settings)[::2])
    monkeypatch.setitem(SIGN, "scale", 0.5)
    again, after = (row["value"] for row in rp.run_study(tmp_path, settings)[::2])
    assert again == adamw != before != after and len(list((tmp_path / "outdated").iterdir())) == 1


def test_any_spelling_names_one_run_and_an_option_names_another():
    def name(settings=None, *assignments):
        return identity.run_name(resolve(parse.read(settings, assignments), None), "corpus")

    assert name() == name({"train.optimizer": "adamw"}) == name({"train.optimizer.eps": 1e-8})
    table = name({"train": {"optimizer": {"kind": "sgd", "momentum": 0.9}}})
    assert (
        table == name(None, "train.optimizer=sgd", "train.optimizer.momentum=0.9") != name(None, "train.optimizer=sgd")
    )


def test_an_annotation_is_enforced_only_if_it_is_a_flag_or_a_range():
    @rp.register_optimizer("annotated")
    def annotated(learning_rate, scale: float = 1.0, momentum: options.Rate | None = None, nesterov: bool = False):
        return optax.sgd(scale * learning_rate, momentum, nesterov)

    def given(**own):
        return dict(TrainConfig(optimizer={"kind": "annotated", **own}).optimizer.given)

    assert repr(given(scale=2)) == "{'scale': 2}"  # As 2.0 it would name another run.
    for wrong in ({"momentum": 2}, {"nesterov": "yes"}):
        with pytest.raises(rp.RelposError, match="must be"):
            given(**wrong)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"train.optimizer": "moun"}, "Did you mean 'muon'"),
        ({"train.optimizer": {"kind": "sgd", "momentun": 0.9}}, "Did you mean 'train.optimizer.momentum'|'momentum'"),
        ({"train.optimizer": {"kind": "sgd", "momentum": 2}}, "momentum must be at least 0 and below 1"),
        ({"train.optimizer": "sgd", "train.beta2": 0.9}, "train.beta2 has no effect on the optimizer sgd"),
        ({"train.optimizer": "free"}, "is a schedule-free optimizer"),
        ({"train.decay": 0.5}, "decay has no effect unless"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, settings, given, message):
    with pytest.raises(rp.RelposError, match=message):
        rp.train(tmp_path / "run", settings | given)
    assert not (tmp_path / "run").exists()
