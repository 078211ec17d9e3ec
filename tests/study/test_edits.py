"""Whatever a user edits in a scheme, a model or an optimizer, an old study folder gives the rows of a new one."""

import os
import shutil

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import relpos_jax as rp
from relpos_jax.study import report, runner

pytestmark = pytest.mark.jobs

# The edits that have been made. Most act only under some settings, or late, or by very little.
MADE = set()
EDITS = (
    ["with memory", "under a window", "past the trained distances", "the first slope"],
    ["in bfloat16", "in training", "the width", "by a millionth"],
    ["from step 4 on", "the state", "one weight"],
)


@rp.register_scheme("edited")
class EditedScheme(rp.Scheme):
    @nn.compact
    def terms(self, context):
        slope = self.param("slope", nn.initializers.constant(0.5 + ("the first slope" in MADE)), ())
        if "with memory" in MADE and context.key_length > context.query_length:
            slope = -slope
        if "under a window" in MADE and context.window:
            slope = 2 * slope
        is_far = (context.offsets < -20) & ("past the trained distances" in MADE)
        return rp.OffsetTerms(
            bias=slope * np.where(is_far, 0, context.offsets)[None], first_offset=context.first_offset
        )


@rp.register_model("edited")
class EditedModel(rp.Transformer):
    @nn.compact
    def __call__(self, tokens, memory, deterministic=True, **others):
        logits, memory = super().__call__(tokens, memory, deterministic=deterministic, **others)
        hidden = nn.Dense(3 if "the width" in MADE else 2, name="extra")(logits)
        gain = 1 + 1e-6 * ("by a millionth" in MADE) + ("in training" in MADE and not deterministic)
        gain += "in bfloat16" in MADE and self.config.dtype == "bfloat16"
        return gain * logits * (1 + jnp.tanh(hidden).mean(-1, keepdims=True)), memory


@rp.register_optimizer("edited")
def edited_optimizer(learning_rate):
    schedule = optax.piecewise_constant_schedule(1.0, {4: 0.1 if "from step 4 on" in MADE else 0.5})
    steps = [optax.sgd(learning_rate, 0.5 if "the state" in MADE else None), optax.scale_by_schedule(schedule)]
    if "one weight" in MADE:
        steps.append(optax.masked(optax.scale(3), lambda params: {name: name == "extra" for name in params}))
    return optax.chain(*steps)


@pytest.fixture
def settings(settings, monkeypatch):
    monkeypatch.setattr(report, "_write_figures", lambda *_: {"length": "", "training": ""})
    monkeypatch.setattr(runner, "check_users_code", lambda _: [])
    MADE.clear()
    return settings | dict.fromkeys(("model.scheme", "model.architecture", "train.optimizer"), "edited")


@pytest.mark.parametrize("seed", range(int(os.environ.get("SWEEP_STUDIES", 2))))
def test_random_edits_give_the_same_rows_in_an_old_folder_as_in_a_new_one(tmp_path, settings, seed):
    rng, old, new = np.random.default_rng(seed), tmp_path / "old", tmp_path / "new"
    settings |= {
        "model.dtype": ["float32", "bfloat16"][seed % 2],
        "model.memory_length": int(rng.choice([0, 4, 8])),
        "model.window": [None, 6, 28][rng.integers(3)],
        "eval.protocols": [["chunked"], ["memory"]][rng.integers(2)],
        "eval.lengths": [32],
    }
    seen = [rp.run_study(old, settings)]
    for part in rng.permutation(len(EDITS)):
        MADE.add(str(rng.choice(EDITS[part])))
        seen.append(rp.run_study(old, settings))
        assert seen[-1] == rp.run_study(new, settings), MADE
        shutil.rmtree(new)
    assert len({rows[0]["value"] for rows in seen}) > 1  # Every edit to the optimizer has an effect.


def test_variants_that_differ_in_a_setting_with_no_effect_are_said_to_be_one_experiment(tmp_path, settings, warned):
    @rp.register_model("bigrams")
    class Bigrams(nn.Module):
        config: rp.ModelConfig

        def init_memory(self, batch_size):
            return ()

        @nn.compact
        def __call__(self, tokens, memory, **_):
            embed = nn.Embed(self.config.vocab_size, self.config.d_model)
            return embed.attend(embed(tokens)), memory

    variants = {"plain": {}, "shifted": {"model.key_shift": True}, "wide": {"model.d_model": 16}}
    rp.run_study(tmp_path, settings | {"model.architecture": "bigrams", "study.variants": variants})
    said = "These variants are one experiment: plain; shifted."
    assert said in warned() and said in (tmp_path / "report.html").read_text()
