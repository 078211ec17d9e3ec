"""An edit counts if it changes what is computed, whoever's file it is in, and otherwise does not."""

import json
import shutil

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.runs import code
from tests.helpers import ROOT
from tests.jobs import TINY, contents, finish, losses, python, read_csv

CELL = {"__name__": __name__, "rp": rp, "SLOPE": 1.0, "UNUSED": 1.0}
exec(
    """
@rp.register_scheme("in a cell")
class InACell(rp.Scheme):
    def terms(self, context):
        return rp.OffsetTerms(bias=SLOPE * context.offsets[None], first_offset=context.first_offset)
""",
    CELL,
)


@pytest.mark.jobs
def test_a_constant_changed_in_another_cell_is_used_and_warned_of(tmp_path, settings, warned, monkeypatch):
    settings |= {"model.scheme": "in a cell", "train.steps": 2}
    rp.train(tmp_path, settings)
    monkeypatch.setitem(CELL, "UNUSED", 2.0)
    before, _ = rp.evaluate(tmp_path)
    assert not warned()
    monkeypatch.setitem(CELL, "SLOPE", -1.0)
    after, _ = rp.evaluate(tmp_path)
    assert "code has changed" in warned() and after["changes"].startswith("code=") and after["value"] != before["value"]
    assert rp.load_run(tmp_path).step == 2 and "code has changed" in warned()
    rp.train(tmp_path, {"train.steps": 3})
    assert "code has changed" in warned()


def test_a_class_of_ours_that_is_patched_in_memory_is_what_runs_and_a_call_clears_the_caches_once(
    tmp_path, settings, monkeypatch
):
    settings |= {"train.steps": 2}
    rp.train(tmp_path / "before", settings)
    terms = rp.T5.terms
    monkeypatch.setattr(rp.T5, "terms", lambda self, context: terms(self, context).map(lambda x: 100 * x))
    looks = []
    monkeypatch.setattr(code, "look_again", lambda look=code.look_again: looks.append(look()))
    rp.train(tmp_path / "patched", settings)
    assert losses(tmp_path / "patched") != losses(tmp_path / "before") and len(looks) == 1


def test_a_program_is_known_by_its_constants_and_never_if_it_calls_python():
    def digest(function):
        return code.of_program(object(), lambda: jax.jit(function).trace(np.ones(4096, np.float32)))

    table = np.arange(4096, dtype=np.float32)
    edited = np.where(table == 2000, 0, table)
    assert digest(lambda x: x * table) == digest(lambda x: x * table.copy()) != digest(lambda x: x * edited)
    assert len({digest(lambda x: jax.pure_callback(np.sin, x, x)) for _ in range(2)}) == 2


# In each file, a text and what replaces it.
NO_EFFECT = [
    ("schemes/t5.py", "import bisect", "import bisect  # A comment."),
    ("model/transformer.py", "x *= config.d_model**0.5", "x = x * config.d_model**0.25 * config.d_model**0.25"),
]
EDITS = {
    "a sign that training would undo": ([("schemes/t5.py", "bias=self.gain", "bias=-self.gain")], {"t5"}),
    "the first weights": ([("model/transformer.py", "or config.d_model**-0.5)", "or 0.3)")], {"t5", "alibi"}),
    "the optimizer": ([("optimizers.py", "adamw(learning_rate, beta1,", "adamw(learning_rate, 0.8,")], {"t5", "alibi"}),
    "the schedule": ([("training/optimizer.py", "math.pi * progress", "3 * progress")], {"t5", "alibi"}),
    "the optimizer, after the steps that are replayed": (
        [("training/step.py", "totals.loss, rate)", "totals.loss, rate * (1 + (state.step > 20)))")],
        {"t5", "alibi"},
    ),
    "rounding, and the evaluation": ([*NO_EFFECT, ("evaluation/text.py", "/ math.log(2)", "/ math.log(4)")], set()),
}


def run_study(folder, edits):
    """With a copy of the package that has these edits. Returns each variant's score."""
    package = shutil.copytree(ROOT / "relpos_jax", folder / "code/relpos_jax", dirs_exist_ok=True)
    for name, old, new in edits:
        text = (package / name).read_text()
        assert old in text
        (package / name).write_text(text.replace(old, new))
    script = f"""
import sys; sys.dont_write_bytecode = True; sys.path.insert(0, {str(package.parent)!r})
import relpos_jax as rp, relpos_jax.study.report as report
report._write_figures = lambda *_: {{"length": "", "training": ""}}
rp.run_study({str(folder / "study")!r}, {str(folder / "study.json")!r})
"""
    with python("-c", script) as process:
        finish(process)
    return {row["variant"]: float(row["value"]) for row in read_csv(folder / "study/results.csv")[::2]}


@pytest.fixture(scope="module")
def unedited(tmp_path_factory, corpus):
    folder = tmp_path_factory.mktemp("unedited")
    study = {"data.source": str(corpus), "study.schemes": ["t5", "alibi"], "train.checkpoint_every": 24}
    study["train.steps"] = 24
    (folder / "study.json").write_text(json.dumps(TINY | study))
    return folder, run_study(folder, [])


@pytest.mark.jobs
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_to_this_package_retrains_just_the_runs_that_it_changes(tmp_path, unedited, name):
    (edits, changed), (folder, before) = EDITS[name], unedited
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("code"))
    trained = {kind: contents(next(tmp_path.glob(f"study/runs/{kind}-*/checkpoints"))) for kind in before}
    after = run_study(tmp_path, edits)
    assert {path.name.partition("-")[0] for path in tmp_path.glob("study/outdated/*")} == changed
    for kind in before.keys() - changed:
        assert contents(next(tmp_path.glob(f"study/runs/{kind}-*/checkpoints"))) == trained[kind]
        assert after[kind] == pytest.approx(before[kind] / (1 if changed else 2), abs=1e-5)
