import builtins
import json
import os
import shutil

import jax
import numpy as np
import pytest
from etils import epath

import relpos_jax as rp
from relpos_jax import storage
from relpos_jax.runs import metrics_log
from relpos_jax.runs.checkpoints import saved_steps
from relpos_jax.runs.metrics_log import MetricsLog, read_metrics
from tests.data.files import write
from tests.jobs import TINY, contents, flags, losses, read_csv, write_corpus
from tests.programs import keep_programs  # noqa: F401


@pytest.fixture(scope="module")
def finished(tmp_path_factory, corpus):
    rp.train(folder := tmp_path_factory.mktemp("finished"), TINY | {"data.source": corpus})
    return folder


@pytest.fixture
def run(finished, tmp_path):
    """A finished run of 6 steps."""
    return shutil.copytree(finished, tmp_path / "run")


def test_a_run_logs_each_step_validates_and_traces(tmp_path, corpus, relpos, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = {"train.validate_every": 3, "train.tensorboard": "true", "train.profile_steps": [2, 3]}
    relpos("train", "--workdir", "relative", *flags(corpus, changes))
    rows = read_metrics(tmp_path / "relative" / "metrics.jsonl")
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 5, 6] and rows[-1]["loss"] < rows[0]["loss"]
    assert all({"loss", "learning_rate", "gradient_norm", "tokens_per_second"} <= set(row) for row in rows)
    assert [row["step"] for row in rows if "validation_bits_per_byte" in row] == [3, 6]
    assert b"gradient_norm" in next(tmp_path.glob("relative/tensorboard/events*")).read_bytes()
    assert list(tmp_path.glob("relative/profile/**/*.xplane.pb"))


def test_raising_the_steps_extends_a_run_on_its_first_schedule(run, tmp_path, corpus, relpos):
    relpos("train", "--workdir", run, *flags(corpus, {"train.steps": 8}))
    relpos("train", "--workdir", run, "--set", "train.steps=10")
    relpos("train", "--workdir", tmp_path / "whole", *flags(corpus, {"train.steps": 10, "train.schedule_steps": 6}))
    assert losses(run) == losses(tmp_path / "whole")
    relpos("train", "--workdir", run, "--set", "train.steps=11", "--set", "train.schedule_steps=100")
    assert [row["learning_rate"] for row in read_metrics(run / "metrics.jsonl")][-2:] == pytest.approx(
        [1e-3, 1e-2], 0.01
    )


def test_a_changed_run_is_refused_and_left_as_it_was(run, tmp_path, corpus, relpos):
    before, other = contents(run), write_corpus(tmp_path / "other.txt", seed=1)
    for change, message in [
        ({"model.d_model": 16}, "model.d_model = 8, not 16"),
        ({"model.scheme": "alibi"}, "model.scheme.kind = t5, not alibi"),
        ({"model.scheme.max_distance": 64}, "max_distance = 128, not 64"),
        ({"train.seed": 1}, "train.seed = 0, not 1"),
        ({"train.steps": 3}, "already at step 6"),
        ({"data.source": other}, "The corpus has changed"),
    ]:
        assert message in relpos("train", "--workdir", run, *flags(corpus, {"train.steps": 9} | change), status=2).err
    assert contents(run) == before


def test_a_loss_that_is_not_finite_stops_the_run_and_is_never_saved(run, relpos):
    changes = ["--set=train.steps=20", "--set=train.learning_rate=1e38"]
    assert "diverged" in relpos("train", "--workdir", run, *changes, status=2).err
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(rp.load_run(run).variables))
    assert all(np.isfinite(loss) for _, loss in losses(run))


@pytest.mark.parametrize("part", ["", "manifest", "training"])
def test_an_emptied_checkpoint_is_moved_aside_and_made_again(run, relpos, part):
    before = losses(run)
    shutil.rmtree(run / "checkpoints" / "6" / part)
    (run / "checkpoints" / "6" / part).mkdir()
    assert rp.load_run(run).step == (6 if part == "training" else 4) and not (run / "damaged").exists()
    assert "Going back to step 4" in relpos("train", "--workdir", run).err
    assert losses(run) == before and saved_steps(run / "checkpoints") == [6, 4, 2]


@pytest.mark.parametrize("name", ["lr[0.01]", "[a]/run", "a*b?", "50% #1 {x}|é"])
def test_a_workdir_may_have_any_name(tmp_path, settings, name):
    assert rp.train(tmp_path / name, settings | {"train.steps": 2}).step == 2
    assert rp.train(tmp_path / name, {"train.steps": 3}).step == 3 and not (tmp_path / name / "damaged").exists()


def test_a_workdir_that_is_not_utf_8_is_refused_before_training(tmp_path, settings):
    with pytest.raises(rp.RelposError, match=r"UTF-8, and .*caf\\xe9 is not"):
        rp.train(tmp_path / os.fsdecode(b"caf\xe9"), settings)


def test_a_first_checkpoint_that_cannot_be_read_back_stops_the_run_there(tmp_path, settings, monkeypatch):
    monkeypatch.setattr(type(storage.resolve(".")), "glob", lambda *_: iter(()))
    with pytest.raises(rp.RelposError, match=r"first checkpoint.* does not read back"):
        rp.train(tmp_path, settings)
    assert [step for step, _ in losses(tmp_path)] == [1, 2]


def test_a_run_killed_before_its_first_checkpoint_keeps_its_settings(run, relpos):
    config, before = (run / "config.json").read_text(), losses(run)
    shutil.rmtree(run / "checkpoints")
    relpos("train", "--workdir", run)
    assert ((run / "config.json").read_text(), losses(run)) == (config, before)
    shutil.rmtree(run / "checkpoints")
    relpos("train", "--workdir", run, "--set=train.steps=4", "--set=train.seed=1")
    assert json.loads((run / "config.json").read_text())["train"]["schedule_steps"] == 4


def test_another_learning_rate_is_warned_of_and_each_stays_on_record(run, relpos):
    change = ["train", "--workdir", run, "--set=train.learning_rate=0.5"]
    assert "train.learning_rate = 0.01, not 0.5. It has no step left" in relpos(*change).err
    assert "step 6 with train.learning_rate = 0.01, not 0.5" in relpos(*change, "--set=train.steps=8").err
    stretches = json.loads((run / "provenance.json").read_text())["stretches"]
    assert [(each["first_step"], each["settings"]["train.learning_rate"]) for each in stretches] == [
        (1, 0.01),
        (7, 0.5),
    ]
    assert {"jax": jax.__version__, "devices": "4 x cpu", "backend": "cpu"}.items() <= stretches[0]["software"].items()


@pytest.mark.parametrize("tail", [bytes(300), bytes(300) + b"\n", b'{"step": 7, "lo\0\0\0ss\n', b"\xff\xfe\n[1]\n"])
def test_a_log_that_a_power_cut_has_damaged_does_not_stop_a_resume(run, relpos, tail):
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(tail)
    relpos("train", "--workdir", run, "--set=train.steps=8")
    assert [step for step, _ in losses(run)] == list(range(1, 9))


def test_a_newer_format_is_refused(run):
    (run / "config.json").write_text(json.dumps(json.loads((run / "config.json").read_text()) | {"format_version": 4}))
    with pytest.raises(rp.RelposError, match="has format 4"):
        rp.load_run(run)


def test_a_run_with_no_memory_trains_saves_and_restores(tmp_path, corpus, relpos):
    for steps in (2, 3):
        relpos("train", "--workdir", tmp_path, *flags(corpus, {"model.memory_length": 0, "train.steps": steps}))
    assert [step for step, _ in losses(tmp_path)] == [1, 2, 3]


def test_bfloat16_keeps_float32_weights_and_resumes(tmp_path, corpus, relpos):
    for steps in (2, 3):
        relpos("train", "--workdir", tmp_path, *flags(corpus, {"model.dtype": "bfloat16", "train.steps": steps}))
    assert {str(x.dtype) for x in jax.tree.leaves(rp.load_run(tmp_path).variables)} == {"float32"}


def test_eval_replaces_a_repeated_measurement_and_keeps_the_others(run, relpos):
    for change in ("eval.split=test", "model.scheme.clamp_len=3", "eval.split=test"):
        assert "Bits per byte" in relpos("eval", "--workdir", run, "--set", change).out
    rows = {row["changes"]: row for row in read_csv(run / "results.csv") if row["metric"] == "bits_per_byte"}
    assert len(read_csv(run / "results.csv")) == 4 and set(rows) == {"", "model.scheme.clamp_len=3"}
    assert rows[""]["value"] != rows["model.scheme.clamp_len=3"]["value"]
    assert "cannot change" in relpos("eval", "--workdir", run, "--set", "model.d_model=16", status=2).err
    assert "other weights" in relpos("eval", "--workdir", run, "--set", "model.scheme.num_buckets=8", status=2).err


def test_generate_prints_what_the_library_draws(run, relpos):
    printed = relpos("generate", "--workdir", run, "--prompt", "to be", "--tokens", 20, "--temperature", 0).out
    loaded = rp.load_run(run)
    sample = rp.generate(loaded.model, loaded.variables, loaded.encode("to be")[None], 20, window=16)
    assert printed == f"to be{loaded.decode(sample.tokens[0])}\n"


def test_a_half_written_last_line_and_steps_past_the_checkpoint_are_dropped(tmp_path):
    path = epath.Path(tmp_path / "metrics.jsonl")
    path.write_text('{"step": 1}\n{"step": 2}\n{"ste')
    MetricsLog(path, 1).add({"step": 2, "loss": 0.5})
    assert read_metrics(path) == [{"step": 1}, {"step": 2, "loss": 0.5}]


def test_the_halves_of_two_lines_around_zeros_make_no_row(tmp_path):
    path = epath.Path(tmp_path / "metrics.jsonl")
    path.write_bytes(b'{"step": 1, "loss": 2.' + bytes(99) + b'7}\n{"step": 5, "loss": 1.5}\n')
    assert read_metrics(path) == [{"step": 5, "loss": 1.5}]


def test_in_a_bucket_the_log_is_rewritten_and_never_appended_to(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "is_local", lambda _: False)
    monkeypatch.setattr(metrics_log, "open", lambda path, _: builtins.open(path, "w"), raising=False)  # noqa: SIM115
    log = MetricsLog(path := epath.Path(tmp_path / "metrics.jsonl"), 0)
    for step in (1, 2):
        log.add({"step": step})
        log.flush()
    assert read_metrics(path) == [{"step": 1}, {"step": 2}]


def test_a_file_that_is_added_to_a_corpus_changes_no_batch_and_one_that_is_changed_is_named(tmp_path, settings):
    folder = write(tmp_path / "texts", {f"{i}.txt": f"the document of number {i}" for i in range(60)})
    settings |= {"data.source": folder, "train.schedule_steps": 6}
    rp.train(tmp_path / "calm", settings)
    rp.train(tmp_path / "run", settings | {"train.steps": 2})
    write(folder, {"notes.txt": "Some notes.", "test_results.txt": "3.5"})
    rp.train(tmp_path / "run", settings)
    assert losses(tmp_path / "run") == losses(tmp_path / "calm") and rp.evaluate(tmp_path / "run")[0]["value"]

    for name in ("notes.txt", "test_results.txt", "3.txt"):
        (folder / name).unlink()
    write(folder, {"7.txt": "Other words."})
    with pytest.raises(rp.RelposError, match=r"Gone: 3\.txt\. Changed: 7\.txt\."):
        rp.train(tmp_path / "run", {"train.steps": 8})
