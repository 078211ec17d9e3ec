"""lm-evaluation-harness, against its own transformers backend. No test here downloads anything."""

import dataclasses
import json
import types

import numpy as np
import pytest

import relpos_jax as rp
from tests.data.tokenizer_shapes import SHAPES
from tests.jobs import read_csv
from tests.pretrained import test_against_transformers as theirs
from tests.pretrained.folders import write_llama, write_llama_with_tokenizer

pytestmark = pytest.mark.peers

PAIRS = [("a cat sat on the", " mat"), ("a cat sat on the", " hat "), ("", "cat"), ("at ", "é"), ("cat " * 40, "at")]
TEXTS = [("cat",), ("a cat at a café. " * 12,)]
PROMPTS = [(each, {"until": until, "max_gen_toks": 12}) for each, _ in PAIRS if each for until in ([], ["h", "ff"])]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    """RULER fetches a sentence splitter unless one seems to be there, and `datasets` counts downloads."""
    (tmp_path / "nltk/tokenizers/punkt_tab").mkdir(parents=True)
    monkeypatch.setenv("NLTK_DATA", str(tmp_path / "nltk"))
    import datasets
    import nltk

    monkeypatch.setattr(nltk.data, "path", [str(tmp_path / "nltk")])
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")


def requests(arguments):
    return [types.SimpleNamespace(args=each) for each in arguments]


@pytest.mark.parametrize(("name", "adds"), [("gpt2", None), ("llama", 1), ("gemma3", 1), ("mpt", None)])
def test_likelihoods_and_generations_are_those_of_the_transformers_backend(tmp_path, monkeypatch, name, adds):
    from lm_eval.models.huggingface import HFLM

    monkeypatch.setitem(theirs.SIZES, "vocab_size", len(SHAPES["byte level"]["model"]["vocab"]))
    write_llama_with_tokenizer(tmp_path / "model", adds)
    theirs.make(name, tmp_path / "model")
    run = rp.load_pretrained(tmp_path / "model")
    for file, text in run.tokenizer.files_for_transformers(run.stop_tokens).items():
        (tmp_path / "model" / file).write_text(text)
    ours, backend = rp.lm_eval_model(run), HFLM(str(tmp_path / "model"), device="cpu", dtype="float32", max_length=64)
    assert ours.max_length == 64
    np.testing.assert_allclose(*(each.loglikelihood(requests(PAIRS)) for each in (ours, backend)), atol=1e-4)
    np.testing.assert_allclose(*(each.loglikelihood_rolling(requests(TEXTS)) for each in (ours, backend)), rtol=1e-5)
    assert ours.generate_until(requests(PROMPTS)) == backend.generate_until(requests(PROMPTS))


def test_a_model_with_memory_reads_any_length_through_its_window(tmp_path, settings):
    run, text = rp.train(tmp_path / "run", settings | {"model.num_layers": 2}), "to be or not " * 9
    streaming = dataclasses.replace(run, model=rp.Transformer(dataclasses.replace(run.model.config, window=16)))
    (total,) = rp.lm_eval_model(run).loglikelihood_rolling(requests([(text,)]))
    assert total == pytest.approx(-rp.token_losses(streaming, text).sum(), rel=1e-5)


@pytest.fixture
def own_task(tmp_path):
    problems = [{"question": f"{i} cats", "options": ["a", "t", "cat"], "answer": i % 3} for i in range(12)]
    (tmp_path / "cats.jsonl").write_text("\n".join(map(json.dumps, problems)))
    task = {"task": "cats", "dataset_path": "json", "dataset_kwargs": {"data_files": str(tmp_path / "cats.jsonl")}}
    task |= {"test_split": "train", "output_type": "multiple_choice", "doc_to_text": "question"}
    (tmp_path / "cats.yaml").write_text(json.dumps(task | {"doc_to_choice": "options", "doc_to_target": "answer"}))
    return str(tmp_path / "cats.yaml")


def test_eval_takes_a_task_beside_our_protocols_and_gives_the_harnesss_number(tmp_path, settings, own_task, relpos):
    import lm_eval

    run = rp.train(tmp_path / "run", settings)
    rows = {row["metric"]: row for row in rp.evaluate(tmp_path / "run", {"eval.harness.tasks": [own_task]})}
    expected = lm_eval.simple_evaluate(rp.lm_eval_model(run), tasks=[own_task], bootstrap_iters=0)["results"]["cats"]
    assert rows["cats/acc"]["value"] == pytest.approx(expected["acc,none"]) and "bits_per_byte" in rows
    assert rows["cats/acc"]["low"] < rows["cats/acc"]["value"] and rows["cats/acc"]["note"] == "12 problems."
    assert "cats/acc" in relpos("eval", "--workdir", tmp_path / "run", f"--set=eval.harness.tasks=[{own_task}]").out


@pytest.mark.parametrize("protocols", [["chunked"], []])
def test_a_study_puts_ruler_by_length_in_its_results_and_measures_it_once(tmp_path, corpus, protocols, monkeypatch):
    from relpos_jax.evaluation.harness import tasks

    given = {"init_from": write_llama(tmp_path / "llama"), "data.source": corpus, "train.steps": 0}
    given |= {
        "eval.protocols": protocols,
        "study.variants": {"plain": {}, "sinks": {"model.window": 8, "model.sinks": 2}},
    }
    given |= {"eval.harness": {"tasks": ["niah_single_1"], "lengths": [700, 900], "limit": 2}}
    rows = rp.run_study(tmp_path / "study", given)
    found = [(x["variant"], x["metric"], x["length"]) for x in read_csv(tmp_path / "study/results.csv")]
    wanted = [(variant, "niah_single_1/score", n) for variant in ("plain", "sinks") for n in ("700", "900")]
    assert [each for each in found if "/" in each[1]] == wanted and (len(found) > 4) == bool(protocols)
    assert "niah_single_1/score" in (tmp_path / "study/report.html").read_text()
    monkeypatch.delattr(tasks, "run_benchmark")
    assert rp.run_study(tmp_path / "study", given) == rows


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("lambada_opnai", "Did you mean 'lambada_openai'"),
        ("lambada_openai", "copy it into the cache"),
        ("a.yaml", "no file"),
    ],
)
def test_a_missing_task_or_data_set_is_named_before_anything_trains(tmp_path, settings, task, message):
    with pytest.raises(rp.RelposError, match=message):
        rp.run_study(tmp_path / "study", settings | {"eval.harness.tasks": [task]})
    assert not (tmp_path / "study").exists()
