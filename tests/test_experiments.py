"""The experiments' configs make sound studies, and the docs show the results that are stored."""

import math
import runpy
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

import relpos_jax as rp
from relpos_jax import storage, tables
from relpos_jax.config import parse
from relpos_jax.data.tasks import TASKS
from relpos_jax.study.plan import make_plan
from tests.helpers import ROOT
from tests.pretrained.folders import write_llama

REFERENCE, REPRODUCTIONS = ROOT / "experiments/reference", ROOT / "experiments/reproductions"


def script(path):
    with mock.patch.object(sys, "path", [str(path.parent), *sys.path]):
        return SimpleNamespace(**runpy.run_path(path))


run = script(REFERENCE / "run.py")
TWO_CORES, ONE_GPU = (run.read_parts(REFERENCE / f"{plan}.toml") for plan in ("two_cores", "one_gpu"))


def studies():
    """The reference comparison's files hold several."""
    for path in sorted(ROOT.glob("experiments/*/*.toml")):
        given = parse.read(path, [])
        parts = run.read_parts(path) if "parts" in given else {"": run.Part(given, None)}
        for name, part in parts.items():
            yield pytest.param(part.settings, id=f"{path.parent.name} {path.stem} {name}")


with mock.patch.dict(TASKS):  # Reading a config imports its modules, which may put their tasks in the place of ours.
    STUDIES, IMPORTED_TASKS = list(studies()), dict(TASKS)


@pytest.mark.parametrize("given", STUDIES)
@pytest.mark.jobs
def test_an_experiment_plans_variants_that_all_differ(given, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(20_000))))
    for key, source in given.get("data", {}).items():
        if source in ("tinyshakespeare", "enwik8"):
            given["data"][key] = str(tmp_path / "text.txt")
    if "init_from" in given:
        given["init_from"] = str(write_llama(tmp_path / "llama"))
    if "harness" in given.get("eval", {}):  # That extra is tested with the peers.
        given |= {"eval": {}, "data": {"source": str(tmp_path / "text.txt")}}
    with mock.patch.dict(TASKS, IMPORTED_TASKS):
        plan = make_plan(given)
    assert len({repr(each.config) for each in plan.variants}) == len(plan.variants)
    seeds = max(len(each.seeds) for each in plan.variants)
    assert seeds >= 3 or "init_from" in given  # There is only one pretrained model.


def variants(part):
    return set(part.settings["study"]["variants"])


def test_the_reference_comparison_has_every_scheme_that_we_ship():
    classes = [each for each in vars(rp).values() if isinstance(each, type) and issubclass(each, rp.Scheme)]
    kinds = {each.kind for each in classes if each is not rp.Scheme}
    for part in TWO_CORES.values():
        takes_none = {"randomized"} if part.settings.get("model", {}).get("memory_length") else set()
        assert part.warm_up or kinds - variants(part) == takes_none


def test_the_plan_for_a_gpu_is_in_step():
    def named(plan):
        return {
            name: ({each.split(" at ")[0] for each in variants(part)}, bool(part.warm_up))
            for name, part in plan.items()
        }

    assert named(ONE_GPU) == named(TWO_CORES)


@pytest.mark.parametrize("sweep", sorted(REFERENCE.glob("results/*/*sweep.csv")), ids=lambda path: path.parent.name)
def test_no_stored_sweep_has_its_best_rate_at_an_edge(sweep):
    rows = tables.read(storage.resolve(sweep))
    assert not [name for name in variants(TWO_CORES[sweep.parent.name]) if run.untried_neighbours(rows, name)]


@pytest.mark.parametrize(
    ("folder", "page"),
    [(REFERENCE, ROOT / "docs/schemes.md"), (REPRODUCTIONS, REPRODUCTIONS / "README.md")],
    ids=["reference", "reproductions"],
)
def test_the_docs_have_the_tables_that_the_results_give(folder, page):
    for table in script(folder / "table.py").draw():
        assert f"\n\n{table}\n" in page.read_text("utf-8")


def test_the_page_of_all_results_is_what_they_give():
    table = script(REFERENCE / "table.py")
    assert (REFERENCE / "results/README.md").read_text("utf-8") == table.page_of_all(table.read_results())


@pytest.fixture
def asked(monkeypatch):
    """The studies that `run_part` asks for. A variant's best rate is `d_ff` / 1000, and past 0.05 it diverges."""
    seen = []

    def pretend(workdir, settings):
        seen.append(settings)
        rows = []
        for name, own in settings["study"]["variants"].items():
            rate = own["train"]["learning_rate"]
            value = None if rate > 0.05 else abs(math.log(1000 * rate / own["model"]["d_ff"]))
            row = {"variant": name, "length": 8, "metric": "bits_per_byte", "value": value}
            rows += [row | {"seed": seed, "run": f"{name}{seed}"} for seed in settings["study"]["seeds"]]
        return rows

    monkeypatch.setitem(run.run_part.__globals__, "run_study", pretend)
    monkeypatch.setattr(run.repeated_words, "DOCUMENTS", 5)
    return seen


def part_with(best, warm_up=None):
    study = {"seeds": [0, 1], "variants": {name: {"model": {"d_ff": each}} for name, each in best.items()}}
    data, measured = {"source": "stdlib", "tokenizer": "bpe:300"}, {"protocols": ["chunked"], "lengths": [8, 16]}
    return run.Part({"data": data, "train": {"learning_rate": 0.008}, "eval": measured, "study": study}, warm_up)


def test_a_sweep_goes_on_until_it_has_passed_the_best_rate_and_never_sees_the_test_split(asked, tmp_path):
    run.run_part(tmp_path, part_with({"+low": 1, "middle": 8, "high": 1000}))
    *sweeps, last = asked
    rates = {name: own["train"]["learning_rate"] for name, own in last["study"]["variants"].items()}
    assert rates == {"+low": 0.001, "middle": 0.008, "high": 0.032}
    assert sum(len(each["study"]["variants"]) for each in sweeps) == 6 + 3 + 5
    assert all(each["eval"]["split"] == "validation" and each["study"]["seeds"] == [0] for each in sweeps)
    assert last["study"]["seeds"] == [0, 1] and "split" not in last["eval"]


def test_each_seed_goes_on_from_its_own_warm_up(asked, tmp_path):
    run.run_part(tmp_path, part_with({"a": 8}, warm_up={"train.steps": 7}))
    assert asked[0]["data"]["source"].endswith("words.jsonl") and asked[0]["train"]["steps"] == 7
    for seed, study in enumerate(asked[-2:]):
        assert study["study"]["seeds"] == [seed] and study["data"] == {"source": "stdlib"}
        assert study["study"]["variants"]["a"]["init_from"] == str(tmp_path / f"warm_up/runs/a{seed}")
