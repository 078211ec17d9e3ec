"""A stored result is reused only if all that made it is the same, and it is as it was written."""

import itertools
import os
import re
import shutil

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import relpos_jax as rp
from relpos_jax.config import parse
from relpos_jax.errors import DivergedError
from relpos_jax.evaluation.measuring import Measurer
from relpos_jax.evaluation.results import Key
from relpos_jax.runs.metrics_log import best_validation, read_metrics
from relpos_jax.study import report, runner
from relpos_jax.study.plan import make_plan
from tests.data.files import write_documents
from tests.jobs import TINY, contents, read_csv, write_corpus

pytestmark = pytest.mark.jobs

SCHEME = """
import numpy as np
import relpos_jax as rp

def penalty(offsets):
    return {sign} * abs(offsets)

@rp.register_scheme("{kind}")
class Mine(rp.Scheme):
    slope: float = {slope}

    def terms(self, context):
        bias = self.slope * penalty(context.offsets)
        return rp.OffsetTerms(bias=np.float32(bias[None]), first_offset=context.first_offset)
"""
NUMBERS = itertools.count()


@pytest.fixture(autouse=True)
def only_the_results(monkeypatch):
    """The figures and the check of the invariants take most of a tiny study's time, and have tests of their own."""
    monkeypatch.setattr(report, "_write_figures", lambda *_: {"length": "", "training": ""})
    monkeypatch.setattr(runner, "check_users_code", lambda _: [])


class Inputs:
    """A study of a user's scheme and a built-in one."""

    def __init__(self, folder, settings):
        self.kind, self.scheme = f"mine_{next(NUMBERS)}", {"sign": -1.0, "slope": 0.5}
        self.file, self.text = folder / f"{self.kind}.py", write_corpus(folder / "text.txt")
        own = {"imports": [self.file], "study.schemes": [self.kind, "t5"], "data.source": self.text}
        self.settings = settings | own | {"train.steps": 2, "model.scheme": {}}

    def run(self, workdir):
        self.file.write_text(SCHEME.format(kind=self.kind, **self.scheme))
        rows = rp.run_study(workdir, self.settings)
        return {(row["variant"], row["seed"]): row["value"] for row in rows if row["metric"] == "bits_per_byte"}


@pytest.fixture
def inputs(tmp_path, settings):
    return Inputs(tmp_path, settings)


@pytest.mark.parametrize(("edit", "reason"), [({"sign": 1.0}, "code has changed"), ({"slope": 2.0}, "scheme.slope")])
def test_runs_whose_code_or_default_changed_train_again_and_the_others_are_reused(
    inputs, tmp_path, warned, edit, reason
):
    study = tmp_path / "study"
    before, untouched = inputs.run(study), contents(next(study.glob("runs/t5-*")))
    inputs.scheme |= edit
    after = inputs.run(study)
    assert after[inputs.kind, 0] != before[inputs.kind, 0] and re.search(f"{reason}.*trains again", warned())
    assert contents(next(study.glob("runs/t5-*"))) == untouched
    assert len(list(study.glob(f"outdated/{inputs.kind}-*/checkpoints/2"))) == 1


def test_a_mended_scheme_no_longer_counts_as_diverged(inputs, tmp_path):
    inputs.scheme["sign"] = "np.nan"
    assert inputs.run(tmp_path / "study")[inputs.kind, 0] is None
    inputs.scheme["sign"] = -1.0
    assert inputs.run(tmp_path / "study")[inputs.kind, 0] > 0


def test_a_run_with_no_record_of_its_code_is_checked_against_its_log(inputs, tmp_path, warned):
    def run_with_no_record():
        for name in ("provenance.json", "checked.json"):
            (next(study.glob(f"runs/{inputs.kind}-*")) / name).unlink(missing_ok=True)
        return inputs.run(study)

    before = inputs.run(study := tmp_path / "study")
    assert run_with_no_record() == before and not (study / "outdated").exists()
    inputs.scheme["sign"] = 1.0
    assert run_with_no_record() != before and "trains again" in warned()


def test_an_edit_past_the_trained_distances_measures_again_and_trains_nothing(inputs, tmp_path):
    inputs.settings["eval.lengths"] = [64]
    inputs.run(study := tmp_path / "study")
    before = read_csv(study / "results.csv")
    inputs.scheme["sign"] = "np.where(offsets < -20, 1.0, -1.0)"
    inputs.run(study)
    moved = [new["length"] for old, new in zip(before, read_csv(study / "results.csv"), strict=True) if old != new]
    assert moved == ["64", "64"] and not (study / "outdated").exists()


def test_a_study_that_is_run_again_runs_no_model(tmp_path, settings, monkeypatch):
    rows, before = rp.run_study(tmp_path, settings), contents(tmp_path / "runs")
    for name in (
        "relpos_jax.study.runner.steps_past",
        "relpos_jax.study.probes.probe",
        "relpos_jax.study.probes.copying",
    ):
        monkeypatch.setattr(name, pytest.fail)
    monkeypatch.setattr(Measurer, "results", pytest.fail)
    assert rp.run_study(tmp_path, settings) == rows and contents(tmp_path / "runs") == before


def test_after_an_upgrade_a_run_is_kept_and_measured_again(tmp_path, settings, monkeypatch):
    rows = rp.run_study(tmp_path, settings)
    measured = len(list(tmp_path.glob("runs/*/measured/*")))
    monkeypatch.setattr("relpos_jax.runs.code.SOURCES_AT_IMPORT", "another release")
    assert rp.run_study(tmp_path, settings) == rows and len(list(tmp_path.glob("runs/*/measured/*"))) == 2 * measured
    assert not (tmp_path / "outdated").exists() and not (tmp_path / "earlier").exists()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_is_kept_where_it_is_only_computed_in_another_way(tmp_path, settings, dtype):
    settings |= {"model.dtype": dtype, "train.steps": 24, "train.checkpoint_every": 24}
    rp.run_study(tmp_path, settings)
    rp.run_study(tmp_path, settings | {"model.backend": "reference", "model.remat": True, "mesh.data": 2})
    assert not (tmp_path / "outdated").exists() and len(list(tmp_path.glob("runs/*"))) == 1


def test_variants_that_share_a_run_keep_its_best_checkpoint_for_any_that_wants_it(tmp_path, settings):
    settings |= {"train.validate_every": 1, "train.learning_rate": 3.0, "train.keep_checkpoints": 2}
    newest = rp.run_study(tmp_path, settings)
    rows = rp.run_study(tmp_path, settings | {"study.grid.eval.checkpoint": ["newest", "best"]})
    best = best_validation(read_metrics(tmp_path / "runs" / rows[0]["run"] / "metrics.jsonl"))
    assert [row["step"] for row in rows[::2]] == [6, best["step"]] and rows[0]["value"] == newest[0]["value"]


def test_a_row_of_an_earlier_step_stays_when_the_run_goes_on(tmp_path, settings):
    for steps in (2, 4):
        rp.train(tmp_path, settings | {"train.steps": steps})
        rp.evaluate(tmp_path)
    assert [row["step"] for row in read_csv(tmp_path / "results.csv")] == ["2", "2", "4", "4"]


def test_a_run_that_diverged_is_tried_again_only_on_another_backend(tmp_path, settings, monkeypatch):
    tries, train_run = [], runner.train_run

    def diverge_on_the_kernel(folder, config, dataset, *others):
        tries.append(config.model.backend)
        if config.model.backend == "cpu":
            folder.write(config, dataset, 0, "cpu")
            raise DivergedError("Training diverged.")
        return train_run(folder, config, dataset, *others)

    monkeypatch.setattr(runner, "train_run", diverge_on_the_kernel)
    values = [rp.run_study(tmp_path, settings | {"model.backend": x})[0]["value"] for x in ("cpu", "cpu", "reference")]
    assert tries == ["cpu", "reference"] and [value is None for value in values] == [True, True, False]


def test_another_study_in_the_folder_leaves_the_firsts_outputs_to_be_had(tmp_path, settings):
    rp.run_study(tmp_path, settings)
    first = {
        name: (tmp_path / name).read_bytes()
        for name in ("rerun.json", "results.csv", "report.html", "tables/summary.md")
    }
    for _ in range(2):
        rp.run_study(tmp_path, settings | {"eval.lengths": [8]})
    assert [path.name for path in (tmp_path / "earlier").iterdir()] == ["1"]
    assert first == {name: (tmp_path / "earlier/1" / name).read_bytes() for name in first}


LINEAR = {"type": "linear", "factor": 8}
AT_EVALUATION = {
    "eval.model.scheme.scaling": [None, LINEAR, LINEAR | {"factor": 2}],
    "eval.model.scheme.kind": ["rope", "rerope"],
    "eval.model.scheme.base": [10000, 5],
    "eval.model.window": [None, 3, 16],
    "eval.model.layers": [None, [{"window": 2}], [{"window": None}]],
    "eval.model.scale": [None, 1.0],
    "eval.protocols": [["chunked"], ["memory"], ["sliding"]],
    "eval.max_tokens": [None, 40, 10**6],
    "eval.split": ["test", "validation"],
    "eval.batch_size": [None, 2],
    "data.prime": [None, 0],
    "data.shuffle": [True, False],
}
CHANGES = st.fixed_dictionaries({}, optional={key: st.sampled_from(each) for key, each in AT_EVALUATION.items()})


@hypothesis.settings(max_examples=150)
@hypothesis.given(base=CHANGES, key=st.sampled_from(list(AT_EVALUATION)), data=st.data())
def test_two_variants_share_a_result_only_if_they_compute_the_same(documents, base, key, data):
    def identity_and_work(value):
        given = TINY | {
            "data.source": documents,
            "model.scheme": {"kind": "rope", "scaling": LINEAR},
            "model.window": 16,
        }
        (variant,) = make_plan(parse.read(given | base | {key: value})).variants
        evaluator, (protocol,) = variant.evaluator, variant.config.eval.protocols
        trained = variant.dataset.training_batch(0, 0, np.arange(4), 4, 32)
        scored = variant.measured_on.checked(variant.config.eval.split).split.head(variant.config.eval.max_tokens)
        arrays = [x.tobytes() for x in (*trained, *scored.read(np.arange(len(scored))))]
        return (variant.run_name, Key.of(evaluator, protocol, 16, {})), (variant.config.eval_model, protocol, arrays)

    try:
        (one, its_work), (other, the_others) = map(
            identity_and_work, data.draw(st.permutations(AT_EVALUATION[key]))[:2]
        )
    except rp.RelposError as refusal:
        assert "has no effect" in str(refusal)
    else:
        assert (one == other) == (its_work == the_others)


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    return write_documents(tmp_path_factory.mktemp("documents") / "text.jsonl")


def test_a_variant_that_lifts_a_trained_scaling_is_measured_for_itself(tmp_path, settings):
    variants = {"as trained": {}, "lifted": {"eval.model.scheme.scaling": "none"}}
    rows = rp.run_study(
        tmp_path, settings | {"model.scheme": {"kind": "rope", "scaling": LINEAR}, "study.variants": variants}
    )
    assert rows[0]["value"] != rows[2]["value"] and rows[2]["changes"] == "model.scheme.scaling=none"


def test_each_backend_of_a_grid_has_a_run_of_its_own(tmp_path, settings):
    rows = rp.run_study(tmp_path, settings | {"study.grid.model.backend": ["reference", "cpu"], "train.steps": 2})
    records = [(tmp_path / "runs" / row["run"] / "provenance.json").read_text() for row in rows[::2]]
    assert ['"backend": "reference"' in records[0], '"backend": "cpu"' in records[1]] == [True, True]


DAMAGES = {
    "rounded": ("results.csv", lambda text: re.sub(rb"(\d\.\d)\d+", rb"\1", text)),
    "cut short": ("results.csv", lambda text: text[:-30]),
    "a row lost": ("results.csv", lambda text: b"".join(text.splitlines(keepends=True)[:-1])),
    "semicolons": ("results.csv", lambda text: text.replace(b",", b";")),
    "zeroed": ("results.csv", lambda text: bytes(len(text))),
    "curve cut short": ("loss_by_position.csv", lambda text: text[: len(text) // 2]),
    "cache emptied": ("measured/*", lambda text: b""),
    "cache edited": ("measured/*", lambda text: text.replace(b".", b".1")),
}


@pytest.mark.parametrize("name", DAMAGES)
def test_damaged_results_are_made_again(tmp_path, settings, warned, monkeypatch, name):
    monkeypatch.setattr("relpos_jax.runs.code.look_again", lambda: None)  # No code is edited, so programs are shared.
    rows, (pattern, damage) = rp.run_study(tmp_path, settings), DAMAGES[name]
    whole = {path: path.read_bytes() for path in tmp_path.glob(f"runs/*/{pattern}")}
    curves = read_csv(tmp_path / "loss_by_position.csv")
    for path, content in whole.items():
        path.write_bytes(damage(content))
    assert rp.run_study(tmp_path, settings) == rows and read_csv(tmp_path / "loss_by_position.csv") == curves
    assert whole and whole == {path: path.read_bytes() for path in whole}
    assert ("had been altered" in warned()) == (name == "rounded")


def edits(inputs, rng):
    def change(key, *values):
        return lambda: inputs.settings.update({key: values[rng.integers(len(values))]})

    return [
        lambda: inputs.scheme.update(sign=-inputs.scheme["sign"]),
        lambda: inputs.scheme.update(slope=inputs.scheme["slope"] + 0.25),
        lambda: write_corpus(inputs.text, seed=rng.integers(1, 99)),
        change("study.seeds", [0, 1], [1]),
        change("train.learning_rate", 0.1, 0.001),
        change("train.steps", 1, 3),
        change("model.window", 3, 5),
        change("eval.max_tokens", 40, 90),
        change("eval.split", "validation", "train"),
        change("eval.protocols", ["memory"], ["sliding"]),
        change("eval.model.scheme.clamp_len", 1, 2),
        change("eval.source", write_corpus(inputs.text.with_name("other.txt"), seed=100)),
    ]


@pytest.mark.parametrize("seed", range(int(os.environ.get("SWEEP_STUDIES", 1))))
def test_any_edits_to_a_studys_inputs_give_the_results_of_a_fresh_folder(inputs, tmp_path, seed):
    rng, used, fresh = np.random.default_rng(seed), tmp_path / "used", tmp_path / "fresh"
    inputs.settings["study.schemes"] = [inputs.kind]
    inputs.run(used)
    for edit in rng.permutation(edits(inputs, rng)):
        before = (used / "results.csv").read_bytes()
        edit()
        inputs.run(used)
        inputs.run(fresh)
        assert before != (used / "results.csv").read_bytes() == (fresh / "results.csv").read_bytes()
        shutil.rmtree(fresh)
