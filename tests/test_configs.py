"""Every shipped config parses, and its training step has the right shapes."""

import dataclasses
import functools
import re
import runpy

import chex
import jax
import pytest

import relpos_jax as rp
from relpos_jax import distributed, tables
from relpos_jax.config import parse
from relpos_jax.config.resolve import resolve
from relpos_jax.config.schema import RunConfig
from relpos_jax.model.weights import weight_shapes
from relpos_jax.study.plan import make_plan
from relpos_jax.training.optimizer import Optimizer
from relpos_jax.training.state import state_shapes
from relpos_jax.training.step import batch_shapes, train_step
from tests.helpers import ROOT
from tests.pretrained.folders import write_llama


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.toml")), ids=lambda path: path.stem)
def test_a_recipes_header_gives_a_command_that_reads_it_and_its_step_gives_back_its_state(path):
    header = " ".join(line.strip("# \\") for line in path.read_text().splitlines() if line.startswith("#"))
    (command,) = re.findall(rf"relpos (\w+) --config configs/{path.name} --workdir \S+", header)
    given = parse.read(path, [])
    assert command == "study" or "study" not in given

    config, mesh = RunConfig.from_settings(given), distributed.one_device(jax.devices()[0])
    train, model = config.train, dataclasses.replace(config.model, scan_layers=True)
    state, batch = state_shapes(model, Optimizer.of(train), train.batch_size, mesh), batch_shapes(train, mesh)
    step = functools.partial(train_step, model, Optimizer.of(train), train.segment_length, mesh)
    after, _ = jax.eval_shape(step, state, batch, 0.1)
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


def test_the_enwik8_recipe_has_41_million_parameters_and_the_papers_evaluation():
    config = RunConfig.from_settings(parse.read(ROOT / "configs" / "enwik8.toml", []))
    assert round(sum(x.size for x in jax.tree.leaves(weight_shapes(config.model))) / 1e6) == 41
    assert (config.eval.segment_length, config.eval.lengths, config.eval_model.scheme.clamp_len) == (80, (2100,), 820)


def experiments():
    """The settings of each study. The reference comparison's files hold several."""
    read_parts = runpy.run_path(ROOT / "experiments/reference/run.py")["read_parts"]
    for path in sorted(ROOT.glob("experiments/*/*.toml")):
        given = parse.read(path, [])
        for part, settings in (read_parts(path) if "parts" in given else {"": given}).items():
            yield pytest.param(settings, id=f"{path.parent.name} {path.stem} {part}")


@pytest.mark.parametrize("given", list(experiments()))
@pytest.mark.jobs
def test_an_experiment_plans_variants_that_all_differ(given, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(20_000))))
    for key, source in given.get("data", {}).items():
        if source in ("tinyshakespeare", "enwik8"):
            given["data"][key] = str(tmp_path / "text.txt")
    if "init_from" in given:
        given["init_from"] = str(write_llama(tmp_path / "llama"))
    if "harness" in given.get("eval", {}):  # That extra is tested with the peers.
        given |= {"eval": {}, "data": {"source": str(tmp_path / "text.txt")}}
    plan = make_plan(given)
    assert len({repr(each.config) for each in plan.variants}) == len(plan.variants)
    assert len(plan.seeds) >= 3 or "init_from" in given  # There is only one pretrained model.


@pytest.mark.parametrize("plan", ["two_cores", "one_gpu"])
def test_the_reference_comparison_has_every_scheme_that_we_ship(plan):
    variants = parse.read(ROOT / f"experiments/reference/{plan}.toml", [])["shared"]["study"]["variants"]
    classes = [each for each in vars(rp).values() if isinstance(each, type) and issubclass(each, rp.Scheme)]
    assert {*variants} == {each.kind for each in classes if each is not rp.Scheme} | {"hybrid"}


def test_the_table_of_schemes_is_drawn_from_the_reference_results():
    folder = ROOT / "experiments/reference"
    table = runpy.run_path(folder / "table.py")["draw"](folder / "two_cores.toml", folder / "results")
    assert f"\n\n{table}\n\n" in (ROOT / "docs/schemes.md").read_text("utf-8")


def test_the_table_of_reproductions_is_drawn_from_their_results():
    folder = ROOT / "experiments/reproductions"
    assert f"\n\n{runpy.run_path(folder / 'table.py')['draw']()}\n\n" in (folder / "README.md").read_text("utf-8")


def test_a_variants_other_seeds_get_its_best_rate_whatever_its_name(tmp_path):
    run_part, studies = runpy.run_path(ROOT / "experiments/reference/run.py")["run_part"], []
    run_part.__globals__["run_study"] = lambda _, settings: studies.append(settings["study"])
    (tmp_path / "report.html").touch()
    tables.replace(tmp_path / "results.csv", {}, [{"variant": "+memory", "learning_rate": 0.03}])
    run_part(tmp_path, {"study": {"seeds": [0, 1], "variants": {"+memory": {}}}})
    assert studies[-1]["variants"] == {"+memory": {"train": {"learning_rate": 0.03}}}
