"""What can see its targets has no value."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.data.batch import Batch
from relpos_jax.errors import SeesTargetsError
from relpos_jax.evaluation.causality import check_causal

PLACES = np.arange(256)
NEXT = PLACES[:, None] + 1 == PLACES

# Which inputs each loss depends on, beside those up to its own.
LEAKS = {
    "the next token": NEXT,
    "its whole block": PLACES[:, None] // 8 == PLACES // 8,
    "across the edge of a long block": NEXT & (PLACES % 128 == 0),
    "the last token": np.tile(PLACES == 255, (256, 1)),
    "far ahead": PLACES[:, None] + 100 < PLACES,
}


def check(sees, rows):
    inputs = np.random.default_rng(0).integers(0, 100, (rows, 256))
    batch = Batch(inputs, inputs, np.zeros_like(inputs), np.ones(inputs.shape, bool))
    return check_causal(rp.ModelConfig(), lambda x: x.inputs @ (np.tri(256) + sees).T, batch)


@pytest.mark.parametrize("rows", [1, 8, 64])
@pytest.mark.parametrize("name", LEAKS)
def test_a_leak_is_found_in_a_batch_of_any_size(name, rows):
    assert check(0, rows) is None
    with pytest.raises(SeesTargetsError, match="can see the tokens that it predicts"):
        check(LEAKS[name], rows)


WHEN = {}


@rp.register_model("looks ahead")
class LooksAhead(nn.Module):
    config: rp.ModelConfig

    def init_memory(self, batch_size):
        return ()

    @nn.compact
    def __call__(self, tokens, memory, deterministic=True, **_):
        embed = nn.Embed(self.config.vocab_size, self.config.vocab_size)
        gate = self.param("gate", nn.initializers.constant(WHEN.get("gate", 1.0)), ())
        peeks = tokens.shape[1] >= WHEN.get("length", 0) and not (deterministic and WHEN.get("in training"))
        return embed(tokens) + peeks * 20 * gate * embed(jnp.roll(tokens, -1, axis=1)), memory


@pytest.fixture
def settings(settings):
    WHEN.clear()
    return settings | {"model.architecture": "looks ahead"}


@pytest.mark.parametrize(("when", "trains"), [({}, False), ({"in training": True}, False), ({"gate": 0.0}, True)])
def test_training_refuses_it_as_soon_as_it_shows(tmp_path, settings, when, trains):
    WHEN.update(when)
    with pytest.raises(rp.RelposError, match="The model looks ahead can see the tokens that it predicts"):
        rp.train(tmp_path, settings)
    assert (tmp_path / "checkpoints").exists() == trains


def test_it_has_no_value_at_the_lengths_where_it_peeks(tmp_path, settings):
    WHEN["length"] = 16
    rp.train(tmp_path, settings)
    short, long = rp.evaluate(tmp_path, {"eval.lengths": [8, 16]})[::2]
    assert short["value"] > 0 and long["value"] is None and "can see the tokens" in long["note"]


@rp.register_scheme("peeks")
class Peeks(rp.Scheme):
    def transform(self, q, k, context):
        return q, k + k[:, -1:] * k


@pytest.mark.jobs
def test_a_study_goes_on_without_it(tmp_path, settings):
    given = {"model.architecture": "transformer", "model.scheme": {}, "study.schemes": ["t5", "peeks"]}
    ours, peeks = rp.run_study(tmp_path, settings | given)[::2]
    assert ours["value"] > 0 and peeks["value"] is None and "can see the tokens" in peeks["note"]
