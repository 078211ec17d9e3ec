"""`init_from`: measuring, extending and comparing from weights that already exist."""

import json

import numpy as np
import pytest
from scipy import stats

import relpos_jax as rp
from tests.helpers import assert_close
from tests.jobs import losses, read_csv
from tests.pretrained.folders import write_llama
from tests.programs import keep_programs  # noqa: F401

YARN = {"type": "yarn", "factor": 2, "original_max_position_embeddings": 16}
ALMOST_NOTHING = {"train.steps": 1, "train.learning_rate": 1e-12}


@pytest.fixture
def pretrained(tmp_path, corpus):
    sizes = {"train.batch_size": 2, "eval.lengths": [32], "eval.protocols": ["chunked"], "mesh.data": 1}
    return {"init_from": write_llama(tmp_path / "llama"), "data.source": corpus, **sizes}


def test_a_model_is_measured_as_it_is_and_each_change_keeps_its_own_rows(tmp_path, pretrained):
    plain, _ = rp.evaluate(tmp_path / "run", pretrained)
    scaled, _ = rp.evaluate(tmp_path / "run", pretrained | {"model.scheme.scaling": YARN})
    assert (plain["step"], plain["changes"]) == (0, "") and "model.scheme.scaling.type=yarn" in scaled["changes"]
    assert plain["value"] != scaled["value"] and plain["share_past_training"] == pytest.approx(0.5, abs=0.03)
    assert rp.load_run(tmp_path / "run").revision == rp.load_pretrained(pretrained["init_from"]).revision


def test_training_starts_from_the_weights_and_resumes_without_them(tmp_path, pretrained):
    longer = pretrained | {"train.segment_length": 32, "model.scheme.scaling": YARN}
    run = rp.train(tmp_path / "still", longer | ALMOST_NOTHING)
    assert_close(run.variables, rp.load_pretrained(pretrained["init_from"]).variables, 1e-9)
    assert (run.training_length, run.model.config.scheme.scaling.factor) == (32, 2)

    longer |= {"train.log_every": 1, "train.schedule_steps": 4}
    rp.train(tmp_path / "whole", longer | {"train.steps": 4})
    rp.train(tmp_path / "halves", longer | {"train.steps": 2})
    (pretrained["init_from"] / "model.safetensors").unlink()
    rp.train(tmp_path / "halves", {"train.steps": 4})
    assert losses(tmp_path / "halves") == losses(tmp_path / "whole")


def test_a_base_model_that_has_changed_is_refused(tmp_path, pretrained):
    rp.evaluate(tmp_path / "run", pretrained)
    write_llama(pretrained["init_from"], seed=1)
    for call in (rp.load_run, rp.evaluate, lambda folder: rp.evaluate(folder, pretrained)):
        with pytest.raises(rp.RelposError, match="has changed"):
            call(tmp_path / "run")


def test_swapping_the_scheme_of_a_run_keeps_what_fits_and_names_the_rest(tmp_path, settings, warned):
    old = rp.train(tmp_path / "t5", settings).variables["params"]
    given = {"init_from": tmp_path / "t5", "data.source": settings["data.source"], "mesh.data": 1}
    new = rp.train(tmp_path / "shaw", given | ALMOST_NOTHING | {"model.scheme": "shaw"}).variables["params"]
    assert_close(new["layer_0"], old["layer_0"], 1e-9)
    warnings = warned()
    assert "not used: positions_shared/table" in warnings and "but new: positions_0/key_table" in warnings
    assert json.loads((tmp_path / "shaw" / "config.json").read_text())["origin"]["revision"].startswith("step-6-")


@pytest.mark.jobs
def test_a_studys_variants_share_one_start_with_or_without_training(tmp_path, pretrained):
    variants = {"plain": {}, "sinks": {"model.window": 16, "model.sinks": 2}, "tuned": ALMOST_NOTHING}
    rows = rp.run_study(tmp_path / "study", pretrained | {"train.steps": 0, "study.variants": variants})
    plain, sinks, tuned = (row["value"] for row in rows[::2] if row["length"] == 32)
    assert plain == rp.evaluate(tmp_path / "alone", pretrained)[0]["value"] == pytest.approx(tuned, abs=1e-5)
    assert abs(sinks - plain) > 1e-3


def test_generate_takes_a_model_with_no_run(pretrained, relpos):
    printed = relpos("generate", f"--set=init_from={pretrained['init_from']}", "--prompt=to", "--temperature=0")
    run = rp.load_pretrained(pretrained["init_from"])
    first = run.model.apply(run.variables, np.array([list(b"\nto")]))[0][0, -1].argmax()
    assert printed.out.startswith("to" + bytes([first]).decode(errors="replace"))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"model.d_model": 16}, "do not fit"),
        ({"init_from": "no/such/folder"}, "neither a folder with a config.json, nor a name"),
        ({"init_from": 3}, "init_from must be text"),
    ],
)
def test_mistakes_are_refused_by_name(tmp_path, pretrained, given, message):
    with pytest.raises(rp.RelposError, match=message):
        rp.train(tmp_path / "run", pretrained | given)


def test_the_best_checkpoint_of_a_base_model_is_the_one_that_is_measured(tmp_path, settings):
    kept = {"eval.checkpoint": "best", "train.validate_every": 3, "train.schedule": "constant"}
    rp.train(tmp_path / "run", settings | kept)
    rp.train(tmp_path / "run", {"train.steps": 12, "train.learning_rate": 30.0})
    given = {key: settings[key] for key in ("data.source", "eval.lengths", "eval.protocols")} | {
        "init_from": tmp_path / "run"
    }
    values = {}
    for each in ("newest", "best"):
        values[each] = rp.evaluate(tmp_path / "measured", given | {"eval.checkpoint": each})[0]["value"]
        assert values[each] == pytest.approx(rp.evaluate(tmp_path / "run", {"eval.checkpoint": each})[0]["value"])
    assert values["best"] < values["newest"]


@pytest.mark.jobs
@pytest.mark.parametrize(
    ("scheme", "change"),
    [
        ({"kind": "learned", "max_length": 8}, {"model.scheme.max_length": 32}),
        ({"kind": "shaw", "left": 3}, {"model.scheme.left": 9}),
        ({"kind": "shaw", "left": 3}, {"model.scheme.per_head": True}),
        ({"kind": "t5"}, {"model.scheme.shared": []}),
        ({"kind": "t5"}, {"model.tie_embeddings": False}),
        ({"kind": "cope", "num_positions": 4}, {"model.scheme.num_positions": 7}),
    ],
    ids=str,
)
def test_a_change_of_shape_keeps_the_weights_that_still_apply(tmp_path, settings, scheme, change):
    settings |= {"model.scheme": scheme, "model.memory_length": 0, "eval.lengths": [8]}
    rp.train(tmp_path / "run", settings)
    given = {key: settings[key] for key in ("data.source", "eval.lengths", "eval.protocols")}
    changed, _ = rp.evaluate(tmp_path / "changed", given | change | {"init_from": tmp_path / "run"})
    assert changed["value"] == pytest.approx(rp.evaluate(tmp_path / "run")[0]["value"], abs=1e-5)


def test_weights_that_were_never_trained_are_not_scored_or_generated_with(tmp_path, pretrained, relpos):
    row, _ = rp.evaluate(tmp_path / "run", pretrained | {"model.scheme": "xl"})
    assert row["value"] is None and "so they need training" in row["note"]
    given = [f"--set=init_from={pretrained['init_from']}", "--set=model.scheme=xl"]
    assert "so they need training" in relpos("generate", *given, "--prompt=a", status=2).err


@pytest.mark.jobs
def test_a_model_that_is_not_trained_is_one_measurement_beside_its_own_length(tmp_path, pretrained):
    variants = {"plain": {}, "narrow": {"model.window": 2}, "xl": {"model.scheme": "xl"}}
    study = {"train.steps": 0, "study.variants": variants, "study.seeds": [0, 1, 2], "study.learning_rates": [0.1, 0.2]}
    rows = [row for row in rp.run_study(tmp_path, pretrained | study) if row["metric"] == "bits_per_byte"]
    assert [(row["variant"], row["length"]) for row in rows] == [(name, n) for name in variants for n in (32, 16)]
    assert all(row["low"] < row["value"] < row["high"] for row in rows[:4]) and rows[4]["value"] is None

    groups = [row for path in tmp_path.glob("runs/rope*/loss_by_document.csv") for row in read_csv(path)]
    bits, weights = (np.array([float(x[key]) for x in groups if x["length"] == "32"]) for key in ("sum", "weight"))
    by_block = (bits / weights).reshape(2, 20)  # The blocks are equal to within a token.
    (found,) = (row for row in read_csv(tmp_path / "tables/differences.csv") if row["length"] == "32")
    assert float(found["p"]) == pytest.approx(stats.ttest_rel(*by_block).pvalue, abs=0.03) and found["seeds"] == "1"
    assert [row["learned"] for row in read_csv(tmp_path / "tables/answers.csv")][2] == ""
