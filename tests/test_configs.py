"""Every shipped config parses, and its training step has the right shapes."""

import dataclasses
import re

import chex
import jax
import pytest

from relpos_jax import distributed
from relpos_jax.config import parse
from relpos_jax.config.resolve import resolve
from relpos_jax.config.schema import RunConfig
from relpos_jax.model.weights import weight_shapes
from relpos_jax.pretrained.checkpoint import FAMILIES
from relpos_jax.pretrained.stored import Options
from relpos_jax.training.state import shapes_of_a_run
from relpos_jax.training.step import trace_step
from tests.helpers import ROOT

every_recipe = pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.stem)


@every_recipe
def test_a_recipe_parses_and_its_header_gives_a_command_that_reads_it(path):
    header = " ".join(line.strip("# \\") for line in path.read_text().splitlines() if line.startswith("#"))
    (command,) = re.findall(rf"relpos (\w+) --config configs/{path.name} --workdir \S+", header)
    given = parse.read(path, []) | {"init_from": None}
    assert command == "study" or "study" not in given
    assert RunConfig.from_settings(given).train.steps


@pytest.mark.scale
@every_recipe
def test_a_recipes_step_gives_back_its_state(path):
    config = RunConfig.from_settings(parse.read(path, []) | {"init_from": None})
    mesh = distributed.one_device(jax.devices()[0])
    config = dataclasses.replace(config, model=dataclasses.replace(config.model, scan_layers=True))
    after, state = trace_step(config, mesh).out_info[0], shapes_of_a_run(config, mesh)
    chex.assert_trees_all_equal_shapes_and_dtypes(after, state)  # Or the second step would compile again.


def test_the_tpu_recipe_is_the_enwik8_model_with_a_batch_that_16_chips_divide():
    one, pod = (resolve(parse.read(ROOT / "configs" / name, []), None) for name in ("enwik8.toml", "enwik8_tpu.toml"))
    chex.assert_trees_all_equal_shapes_and_dtypes(weight_shapes(one.model), weight_shapes(pod.model))
    assert pod.train.batch_size % 16 == 0 and pod.eval.lengths == one.eval.lengths


@pytest.mark.parametrize("name", ["fineweb", "fineweb_tpu"])
def test_the_fineweb_recipes_have_124_million_parameters_and_read_10_billion_tokens(name):
    config = RunConfig.from_settings(parse.read(ROOT / f"configs/{name}.toml", []))
    assert round(sum(x.size for x in jax.tree.leaves(weight_shapes(config.model))) / 1e6) == 124
    assert round(config.train.steps * config.train.batch_size * config.train.step_length / 1e9) == 10


def test_the_recipe_for_a_long_context_spells_out_the_model_that_it_starts_from():
    sizes = {"hidden_size": 4096, "intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    theirs, _ = FAMILIES["qwen3"].read(Options(sizes | {"rope_theta": 1e6}))
    ours = RunConfig.from_settings(parse.read(ROOT / "configs/extend_8b.toml", []) | {"init_from": None}).model
    unstretched = ours.scheme.clone(scaling=None)
    assert dataclasses.replace(ours, scheme=unstretched, dtype="float32", remat=False, scan_layers=False) == theirs
    assert round(sum(x.size for x in jax.tree.leaves(weight_shapes(ours))) / 1e8) == 82


def test_the_enwik8_recipe_has_41_million_parameters_and_the_papers_evaluation():
    config = RunConfig.from_settings(parse.read(ROOT / "configs" / "enwik8.toml", []))
    assert round(sum(x.size for x in jax.tree.leaves(weight_shapes(config.model))) / 1e6) == 41
    assert (config.eval.segment_length, config.eval.lengths, config.eval_model.scheme.clamp_len) == (80, (2100,), 820)
