"""Runs and studies of the third data rules keep their batches. The archive was made by the release that had them."""

import json

import numpy as np
import pytest
from etils import epath

import relpos_jax as rp
from relpos_jax import legacy
from relpos_jax.config import parse
from relpos_jax.data.config import RULES, DataConfig
from relpos_jax.data.rules import TODAYS_RULES
from relpos_jax.runs.folder import RunFolder
from relpos_jax.study.plan import make_plan
from tests.helpers import unpack
from tests.jobs import contents, losses, read_csv
from tests.programs import keep_programs  # noqa: F401


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(unpack("3-data", tmp_path))
    return tmp_path


@pytest.mark.parametrize("name", ["text", "bpe", "shards", "mixture", "task", "misread"])
def test_a_run_goes_on_with_the_batches_that_it_began_with(stored, warned, name):
    run = rp.train(f"runs/{name}", {"train.steps": 4})
    expected = json.loads((stored / "losses.json").read_text())[name]
    np.testing.assert_allclose([loss for _, loss in losses(stored / "runs" / name)], expected, rtol=0, atol=1e-5)
    assert RunFolder(f"runs/{name}").rules() == 3 and run.stop_tokens == ((10,) if name == "task" else ())
    assert ("keeps the batches that it began with" in warned()) == (name == "misread")


@pytest.mark.jobs
@pytest.mark.parametrize(("study", "wrong"), [("study", {"table", "parts", "ended"}), ("task_study", set())])
def test_a_study_trains_again_only_on_what_was_misread(stored, study, wrong):
    def checkpoints():
        return {path: data for path, data in contents(stored / study / "runs").items() if "checkpoints" in path.parts}

    trained, old = checkpoints(), {row["variant"]: row["run"] for row in read_csv(stored / study / "results.csv")}
    new = {row["variant"]: row["run"] for row in rp.run_study(study, f"{study}.json")}
    assert {name for name in old if old[name] != new[name]} == wrong and trained.items() <= checkpoints().items()
    assert not (stored / study / "outdated").exists()


def test_another_study_in_that_folder_has_todays_rules(stored):
    def rules(changes):
        settings = json.loads((stored / "study.json").read_text()) | changes
        return make_plan(parse.read(settings), epath.Path(stored / "study")).variants[0].dataset.rules

    assert rules({}) == rules({"study.seeds": [0, 1]}) == 3 and rules({"model.memory_length": 0}) == RULES


def test_shards_that_list_no_files_are_refused_if_one_is_lost(stored, settings):
    (stored / "shards/test_000000.bin").unlink()
    with pytest.raises(rp.RelposError, match=r"test_000000\.bin, which relpos tokenize wrote, is missing"):
        rp.train("new", settings | {"data.source": "shards", "data.tokenizer": "tokenizer.json"})


@pytest.mark.parametrize("key", ["corpus", "batches", "rules", "data"])
def test_a_config_that_lacks_a_key_is_refused_by_name(stored, key):
    whole = json.loads((path := stored / "runs/text/config.json").read_text())
    path.write_text(json.dumps({name: value for name, value in whole.items() if name != key}))
    with pytest.raises(rp.RelposError, match=rf"config\.json is damaged: it has no {key}"):
        rp.load_run("runs/text")


def test_an_entry_that_matches_no_token_file_stops_only_a_new_run(tmp_path):
    for split in ("train", "validation"):
        np.arange(50, dtype="<u2").tofile(tmp_path / f"{split}.bin")
    config = DataConfig(source=str(tmp_path), splits={"train": "tr*", "validation": "val*", "test": "test*"})
    assert [file.name for file in legacy.THIRD_RULES.find(config).files] == ["train.bin", "validation.bin"]
    with pytest.raises(rp.RelposError, match=r"data.splits.test: .* holds no files"):
        TODAYS_RULES.find(config)
