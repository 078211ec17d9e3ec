"""Every setting takes effect or is refused, and means the same however it is spelt."""

import json
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relpos_jax as rp
from relpos_jax.config import parse
from relpos_jax.config.layering import flatten, nest
from relpos_jax.config.resolve import resolve
from relpos_jax.runs.base_models import open_base_model
from relpos_jax.study.variants import read_study
from tests.pretrained.folders import write_llama
from tests.programs import keep_programs  # noqa: F401

LINEAR = {"type": "linear", "factor": 8}
YARN = {"type": "yarn", "factor": 2, "original_max_position_embeddings": 16}
OPTIONS = {
    "t5": {"gain": [1.0, 3.0], "num_buckets": [8, 32]},
    "shaw": {"left": [2, 64], "clamp_len": [1]},
    "rope": {"base": [500.0, 10000.0], "scaling": [LINEAR, YARN]},
    "rerope": {"max_distance": [4], "rotary_dim": [2]},
    "xpos": {"base": [50.0]},
    "learned": {"per_document": [False, True], "max_length": [99]},
    "sinusoidal": {"amplitude": [1.0]},
}
OTHERS = {"model.window": [4], "model.scale_embeddings": [False], "train.steps": [3], "eval.lengths": [[8, 16]]}


def some_of(choices):
    return st.fixed_dictionaries({}, optional={key: st.sampled_from(values) for key, values in choices.items()})


SCHEMES = st.sampled_from(list(OPTIONS)).flatmap(lambda kind: st.tuples(st.just(kind), some_of(OPTIONS[kind])))


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return str(write_llama(tmp_path_factory.mktemp("llama"), rope_theta=77.0))


def config_of(settings, *assignments):
    return resolve(parse.read(settings, assignments), open_base_model)


@settings(max_examples=60)
@given(scheme=SCHEMES, others=some_of(OTHERS), is_pretrained=st.booleans(), order=st.randoms())
def test_any_spelling_of_the_same_settings_gives_the_same_config(llama, scheme, others, is_pretrained, order):
    kind, options = scheme
    others = others | {"init_from": llama} if is_pretrained else others
    table = {"kind": kind, **options}
    dotted = [*others.items(), ("model.scheme", kind), *flatten(options, "model.scheme.").items()]
    order.shuffle(dotted)
    expected = config_of(others | {"model.scheme": table})

    made = type(rp.make_scheme(kind))(**options)
    for spelling in (dict(dotted), nest(dict(dotted)), others | {"model.scheme": made}, expected.to_settings()):
        assert config_of(spelling) == expected
    assert config_of(None, *(f"{key}={json.dumps(value)}" for key, value in dotted)) == expected
    with tempfile.TemporaryDirectory() as folder:
        (toml := Path(folder, "a.toml")).write_text("".join(f'"{k}" = {json.dumps(v)}\n' for k, v in dotted))
        assert config_of(toml) == expected

    for study in (
        {"study.schemes": [kind], "study.scheme_options": {kind: options}},
        {"study.variants": {"a": {"model.scheme": made}}},
        {"study.grid.model.scheme": [table]},
    ):
        _, variants = read_study(parse.read(others | study))
        assert [config() for config in variants.values()] == [expected]
    if expected.model.is_relative:
        for spelling in (table, made):
            assert config_of(others | {"model.layers": [{"scheme": spelling}]}).model.period == expected.model.period


@pytest.mark.parametrize("scheme", ["rerope", rp.ReRoPE(max_distance=4), {"kind": "xpos"}, rp.RoPE()], ids=str)
@pytest.mark.parametrize("where", ["model.scheme", "eval.model.scheme", "model.layers", "eval.model.layers"])
def test_an_option_that_is_not_given_stays_the_models(llama, scheme, where):
    given = {"init_from": llama, "train.steps": 0, where: [{"scheme": scheme}] if "layers" in where else scheme}
    assert [(each.base, each.interleaved) for each in config_of(given).eval_model.schemes] == [(77, False)]


def test_an_option_that_is_given_holds_even_at_its_default(llama):
    assert config_of({"init_from": llama, "model.scheme": rp.RoPE(base=10000)}).model.scheme.base == 10000


def test_a_layer_keeps_what_its_entry_leaves_out():
    layers = [{"scheme": {"kind": "rope", "base": 500}, "window": 4}, {"scheme": "none"}]
    model = config_of({"model.layers": layers, "eval.model.layers": [{"scheme": "rerope"}, {}]}).eval_model
    assert model.period == ((rp.ReRoPE(base=500), 4), (rp.NoPositions(), None))


def test_an_option_of_the_models_scheme_reaches_the_layers_that_spell_that_scheme_out():
    given = {"model.scheme": "rope", "model.layers": [{"scheme": "rope"}, {"scheme": "none"}]}
    assert config_of(given | {"eval.model.scheme.scaling": LINEAR}).eval_model.layer(0).scheme.scaling.factor == 8


def test_t5_gets_a_fair_trial_everywhere_but_the_class_computes_what_it_did():
    for each in ({"model.scheme": "t5"}, {"model.scheme": rp.T5()}, {"model.layers": [{"scheme": "t5"}]}):
        assert config_of(each).model.schemes == [rp.T5(gain=8)]
    assert (
        rp.T5().gain == rp.make_scheme("t5").gain == config_of({"model.scheme": rp.T5(gain=1)}).model.scheme.gain == 1
    )


def test_a_subclass_keeps_a_default_of_its_own():
    @rp.register_scheme("gentle t5")
    class Gentle(rp.T5):
        gain: float = 2.0

    assert config_of({"model.scheme": "gentle t5"}).model.scheme.gain == 2


@pytest.mark.parametrize("scale_embeddings", [True, False])
@pytest.mark.parametrize("kind", ["learned", "sinusoidal"])
def test_absolute_positions_start_no_larger_than_the_embeddings_and_at_0_in_each_document(kind, scale_embeddings):
    config = config_of({"model.scheme": kind, "model.scale_embeddings": scale_embeddings}).model
    model, tokens = rp.Transformer(config), np.array([[1, 2, 3, 1, 2, 3]])
    params = model.init(jax.random.key(0), tokens)["params"]
    embeddings = params["embedding"].std() * (8 if scale_embeddings else 1)
    positions = (
        params["positions_shared"]["position_table"].std() if kind == "learned" else config.scheme.amplitude * 0.5**0.5
    )
    assert positions / embeddings == pytest.approx(0.71, abs=0.03)
    logits, _ = model.apply({"params": params}, tokens, None, np.array([[0, 0, 0, 1, 1, 1]]))
    np.testing.assert_allclose(logits[0, :3], logits[0, 3:], atol=1e-5)


@pytest.mark.parametrize("where", ["model", "eval.model"])
def test_another_type_of_scaling_replaces_the_trained_one_only_on_purpose(tmp_path, where):
    given = {"init_from": write_llama(tmp_path, rope_scaling=LINEAR), "train.steps": 0}
    with pytest.raises(rp.RelposError, match=r'a linear scaling of 8, and the yarn .* replaces = "linear"'):
        config_of(given | {f"{where}.scheme.scaling": YARN})
    replaced = config_of(given | {f"{where}.scheme.scaling": YARN | {"replaces": "linear"}})
    assert replaced.eval_model.scheme.scaling.type == "yarn"


def test_a_run_that_was_killed_before_its_first_checkpoint_keeps_its_settings_beside_init_from(tmp_path, llama, corpus):
    given = {"init_from": llama, "data.source": corpus, "train.steps": 2, "train.batch_size": 2, "mesh.data": 1}
    rp.train(tmp_path, given)
    before = (tmp_path / "config.json").read_text()
    (tmp_path / "checkpoints").rename(tmp_path / "lost")
    assert rp.train(tmp_path, {"init_from": llama}).step == 2 and (tmp_path / "config.json").read_text() == before
