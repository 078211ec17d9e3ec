"""A stored result is reused only if all that made it is the same, and it is as it was written."""

import itertools
import os
import re
import shutil

import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.study import checks, report
from tests.jobs import contents, read_csv, write_corpus

pytestmark = pytest.mark.jobs

SCHEME = """
import jax.numpy as jnp
import relpos_jax as rp

def penalty(offsets):
    return {sign} * abs(offsets)

@rp.register_scheme("{kind}")
class Mine(rp.Scheme):
    slope: float = {slope}

    def terms(self, context):
        bias = self.slope * penalty(jnp.asarray(context.offsets))
        return rp.OffsetTerms(bias=bias[None], first_offset=context.first_offset)
"""
NUMBERS = itertools.count()


@pytest.fixture(autouse=True)
def only_the_results(monkeypatch):
    """The figures and the check of the laws take most of a tiny study's time, and have tests of their own."""
    monkeypatch.setattr(report, "_write_figures", lambda *_: {"length": "", "training": ""})
    monkeypatch.setattr(checks, "check_scheme", lambda *_, **__: None)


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
    inputs.scheme["sign"] = "jnp.nan"
    assert inputs.run(tmp_path / "study")[inputs.kind, 0] is None
    inputs.scheme["sign"] = -1.0
    assert inputs.run(tmp_path / "study")[inputs.kind, 0] > 0


def test_a_run_with_no_record_of_its_code_is_reused_with_a_warning_until_that_changes(inputs, tmp_path, warned):
    study = tmp_path / "study"
    before = inputs.run(study)
    next(study.glob(f"runs/{inputs.kind}-*/provenance.json")).unlink()
    for _ in range(2):
        assert inputs.run(study) == before and f"Runs of {inputs.kind} were stored with no record" in warned()
    assert not (study / "outdated").exists()
    inputs.scheme["sign"] = 1.0
    assert inputs.run(study) != before and "no record" not in warned()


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
    "probe emptied": ("probes/*", lambda text: b""),
    "probe edited": ("probes/*", lambda text: text.replace(b"0.", b"1.")),
}


@pytest.mark.parametrize("name", DAMAGES)
def test_damaged_results_are_measured_again(tmp_path, settings, warned, name):
    rows, (pattern, damage) = rp.run_study(tmp_path, settings), DAMAGES[name]
    (path,), curves = tmp_path.glob(f"runs/*/{pattern}"), read_csv(tmp_path / "loss_by_position.csv")
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert rp.run_study(tmp_path, settings) == rows and read_csv(tmp_path / "loss_by_position.csv") == curves
    assert path.read_bytes() == whole and ("had been altered" in warned()) == (name == "rounded")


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
        change("eval.split", "validation", "all"),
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
