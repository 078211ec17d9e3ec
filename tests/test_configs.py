"""Every shipped config parses, and its training step has the right shapes."""

import dataclasses
import functools

import jax
import pytest

from relpos_jax import mesh as meshes
from relpos_jax.model.weights import weight_shapes
from relpos_jax.runs import reading
from relpos_jax.runs.config import RunConfig
from relpos_jax.study.plan import make_plan
from relpos_jax.training.optimizer import Optimizer
from relpos_jax.training.state import state_shapes
from relpos_jax.training.step import batch_shapes, train_step
from tests.helpers import ROOT
from tests.pretrained.folders import write_llama


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.stem)
def test_a_recipe_steps_in_the_abstract_and_its_header_gives_its_command(path):
    config, mesh = RunConfig.from_settings(reading.read(path, [])), meshes.one_device(jax.devices()[0])
    train, model = config.train, dataclasses.replace(config.model, scan_layers=True)
    state, batch = state_shapes(model, train.batch_size, mesh), batch_shapes(train, mesh)
    step = functools.partial(train_step, model, Optimizer.of(train), train.segment_length, mesh)
    after, measured = jax.eval_shape(step, state, batch, 0.1)
    assert after.memory.inputs.shape == state.memory.inputs.shape and measured.loss.shape == ()
    assert f"--config configs/{path.name}" in path.read_text()


def test_the_enwik8_recipe_has_41_million_parameters_and_the_papers_evaluation():
    config = RunConfig.from_settings(reading.read(ROOT / "configs" / "enwik8.toml", []))
    assert round(sum(x.size for x in jax.tree.leaves(weight_shapes(config.model))) / 1e6) == 41
    assert (config.eval.segment_length, config.eval_lengths, config.eval_model.scheme.clamp_len) == (80, (2100,), 820)


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/*/*.toml")), ids=lambda path: path.parent.name)
def test_an_experiment_still_makes_a_plan(path, tmp_path):
    given = reading.read(path, [])
    if given.get("data", {}).get("source") == "tinyshakespeare":
        given["data"]["source"] = str(tmp_path / "text.txt")
        (tmp_path / "text.txt").write_text(" ".join(map(str, range(20_000))))
    if "init_from" in given:
        given["init_from"] = str(write_llama(tmp_path / "llama"))
    plan = make_plan(given)
    assert len(plan.variants) > 1
    assert len(plan.seeds) >= 3 or "init_from" in given  # There is only one pretrained model.
