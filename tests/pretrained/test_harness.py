"""lm-evaluation-harness, against its own transformers backend. No test here downloads anything."""

import dataclasses
import json
import threading
import types

import jax
import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.config.schema import HarnessConfig
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.model.sampling import Sampling
from tests.data.tokenizer_shapes import SHAPES
from tests.jobs import PATIENCE, read_csv
from tests.pretrained import test_against_transformers as theirs
from tests.pretrained.folders import write_chat_model, write_llama

pytestmark = pytest.mark.peers

BYTES = Tokenizer()
PAIRS = [("a cat sat on the", " mat"), ("a cat sat on the", " hat "), ("", "cat"), ("at ", "é"), ("cat " * 40, "at")]
TEXTS = [("cat",), ("a cat at a café. " * 12,)]
PROMPTS = [(each, {"until": until, "max_gen_toks": 12}) for each, _ in PAIRS if each for until in ([], ["h", "ff"])]
PROMPTS += [("a cat", {"until": [], "max_gen_toks": 12, "do_sample": True, "temperature": 0.7, "top_p": 1e-4})]
CHAT = [{"role": role, "content": f"{role} speaks"} for role in ("system", "user", "assistant")]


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


def backend_of(folder, **options):
    from lm_eval.models.huggingface import HFLM

    return HFLM(str(folder), device="cpu", dtype="float32", **options)


def load(name, tokenizer=BYTES, **options):
    from relpos_jax.evaluation.harness.tasks import load_benchmarks

    return load_benchmarks(HarnessConfig(tasks=(name,), **options), tokenizer)


@pytest.mark.parametrize(("name", "adds"), [("gpt2", None), ("llama", 1), ("gemma3", 1), ("mpt", None)])
def test_likelihoods_and_generations_are_those_of_the_transformers_backend(tmp_path, monkeypatch, name, adds):
    monkeypatch.setitem(theirs.SIZES, "vocab_size", len(SHAPES["byte level"]["model"]["vocab"]))
    write_chat_model(tmp_path / "model", adds)
    theirs.make(name, tmp_path / "model")
    (tmp_path / "model/generation_config.json").write_text(json.dumps({"eos_token_id": 2, "repetition_penalty": 1.4}))
    run = rp.load_pretrained(tmp_path / "model")
    ours, backend = rp.lm_eval_model(run), backend_of(tmp_path / "model", max_length=64)
    assert ours.max_length == 64
    np.testing.assert_allclose(*(each.loglikelihood(requests(PAIRS)) for each in (ours, backend)), atol=1e-4)
    np.testing.assert_allclose(*(each.loglikelihood_rolling(requests(TEXTS)) for each in (ours, backend)), rtol=1e-5)
    assert ours.generate_until(requests(PROMPTS)) == backend.generate_until(requests(PROMPTS))
    for is_open in (True, False):
        assert ours.apply_chat_template(CHAT, is_open) == backend.apply_chat_template(CHAT, is_open)


def test_every_device_scores_and_generates_and_a_stop_string_ends_the_work(tmp_path, monkeypatch):
    from relpos_jax.evaluation.harness import model

    def spy(own, variables, *arguments, stop_when, **options):
        together.wait()
        used.update(variables["params"]["embedding"].devices())
        return rp.generate(
            own, variables, *arguments, stop_when=lambda x: seen.append(len(x)) or stop_when(x), **options
        )

    run, used, seen = rp.load_pretrained(write_chat_model(tmp_path / "model")), set(), []
    with jax.default_device(jax.devices()[1]):
        alone = rp.lm_eval_model(run)
    texts = alone.generate_until(requests(PROMPTS[:8:2]))
    asked = [
        (prompt, {"until": [text[1:4]], "max_gen_toks": 12})
        for (prompt, _), text in zip(PROMPTS[:8:2], texts, strict=True)
    ]
    spread, together = rp.lm_eval_model(run), threading.Barrier(4, timeout=PATIENCE)
    assert (alone._scorer.mesh.size, spread._scorer.mesh.size) == (1, 4)
    np.testing.assert_allclose(*(each.loglikelihood(requests(PAIRS)) for each in (alone, spread)), atol=1e-4)
    expected = alone.generate_until(requests(asked))
    monkeypatch.setattr(model, "generate", spy)
    assert spread.generate_until(requests(asked)) == expected
    assert used == set(jax.devices()) and len(seen) < 4 * 12


def test_sampled_texts_do_not_depend_on_the_devices_and_differ_between_requests_and_calls(tmp_path):
    run = rp.load_pretrained(write_chat_model(tmp_path / "model"))
    with jax.default_device(jax.devices()[1]):
        alone = rp.lm_eval_model(run)
    sampled = {"until": [], "max_gen_toks": 12, "do_sample": True, "temperature": 2.0}
    asked = requests([(prompt, sampled) for prompt in ("a cat", "at", "cat " * 9) * 2])
    texts = alone.generate_until(asked)
    assert rp.lm_eval_model(run).generate_until(asked) == texts
    assert len(set(texts)) == 6 and alone.generate_until(asked) != texts


def test_generation_ends_at_a_stop_string_that_is_a_special_token(tmp_path):
    from relpos_jax.evaluation.harness.decoding import Ending

    run = rp.load_pretrained(write_chat_model(tmp_path / "model"))
    drawn = run.encode("at<unk>cat</s>")[1:]
    texts = [Ending(rp.lm_eval_model(run).tokenizer, (2,), until).text(drawn) for until in (["<unk>"], [])]
    assert texts == ["at", "atcat"]


def test_sampling_has_the_defaults_of_transformers_and_refuses_what_is_not_built():
    from relpos_jax.evaluation.harness.decoding import Decoding

    of_the_model = {"top_p": 0.5, "temperature": 0.1, "min_p": 0.1, "bos_token_id": 1}
    assert Decoding.of({}, of_the_model, "</s>").sampling == Sampling.of()
    assert Decoding.of({"temperature": 0.7}, of_the_model | {"min_p": None}, None).sampling == Sampling.of(0.7, 50, 0.5)
    for asked in ({"temperature": 0.7}, {"num_beams": 2}, {"min_new_tokens": 1}):
        with pytest.raises(rp.RelposError, match="not built"):
            Decoding.of(asked, of_the_model, None)


def test_an_answer_that_merges_into_its_context_is_refused(tmp_path):
    run = rp.load_pretrained(write_chat_model(tmp_path / "model"))
    with pytest.raises(rp.RelposError, match="adds no token"):
        rp.lm_eval_model(run).loglikelihood(requests([("so a", "t")]))
    with pytest.raises(rp.RelposError, match="adds no token"):
        load(write_task(tmp_path, doc_to_text="so a", target_delimiter=""), tokenizer=run.tokenizer)


def test_a_model_that_was_trained_here_is_prompted_as_it_trained_and_so_is_its_export(tmp_path, settings):
    tokenizer = write_chat_model(tmp_path / "model", adds=1) / "tokenizer.json"
    settings |= {"model.scheme": "rope", "model.memory_length": 0, "model.logit_bias": False}
    for name in ("bytes", tokenizer):
        run, text = rp.train(tmp_path / f"run{name == 'bytes'}", settings | {"data.tokenizer": name}), "to\nbe"
        ours, nats = rp.lm_eval_model(run), rp.token_losses(run, text)
        assert ours.loglikelihood(requests([(text[0], text[1:])]))[0][0] == pytest.approx(-nats[1:].sum(), abs=1e-4)
        assert ours.loglikelihood_rolling(requests([(text,)])) == pytest.approx([-nats.sum()], abs=1e-4)
    rp.export(run := rp.load_run(tmp_path / "runTrue"), tmp_path / "export")
    backend, nats = backend_of(tmp_path / "export"), rp.token_losses(run, text)
    assert backend.loglikelihood_rolling(requests([(text,)])) == pytest.approx([-nats.sum()], abs=1e-4)
    asked = {"until": [], "max_gen_toks": 4}
    ours = rp.lm_eval_model(run).generate_until(requests([(text, asked)]))
    assert backend.generate_until(requests([("\n" + text, asked)])) == ours


def test_a_model_with_memory_reads_any_length_through_its_window(tmp_path, settings):
    run, text = rp.train(tmp_path / "run", settings | {"model.num_layers": 2}), "to be or not " * 9
    streaming = dataclasses.replace(run, model=rp.Transformer(dataclasses.replace(run.model.config, window=16)))
    (total,) = rp.lm_eval_model(run).loglikelihood_rolling(requests([(text,)]))
    assert total == pytest.approx(-rp.token_losses(streaming, text).sum(), rel=1e-5)


def write_task(folder, name="cats", count=12, more="", **options):
    problems = [{"question": f"{i} {name}", "options": ["a", "t", "cat"], "answer": i % 3} for i in range(count)]
    (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, problems)))
    task = {"task": name, "dataset_path": "json", "dataset_kwargs": {"data_files": str(folder / f"{name}.jsonl")}}
    task |= {"test_split": "train", "output_type": "multiple_choice", "doc_to_text": "question"}
    task |= {"doc_to_choice": "options", "doc_to_target": "answer"} | options
    (folder / f"{name}.yaml").write_text("".join(f"{key}: {json.dumps(x)}\n" for key, x in task.items()) + more)
    return str(folder / f"{name}.yaml")


@pytest.fixture
def own_task(tmp_path):
    return write_task(tmp_path)


@pytest.fixture
def score(tmp_path):
    from relpos_jax.evaluation.harness.tasks import run_benchmark

    model = rp.lm_eval_model(rp.load_pretrained(write_chat_model(tmp_path / "model")))
    return lambda *given: {x.name: found for x, found in run_benchmark(given[0], model, None, *given[1:]).items()}


def test_examples_are_drawn_as_the_harness_draws_them_and_not_where_a_task_forbids_them(tmp_path, score):
    import lm_eval

    def contexts(benchmark):
        return [each.args[0] for each in benchmark.loaded["tasks"]["cats"].instances[::3]]

    assert contexts(*load(write_task(tmp_path, num_fewshot=0), num_fewshot=2))[0] == "0 cats"
    score(benchmark := load(task := write_task(tmp_path), num_fewshot=2)[0])
    model = rp.lm_eval_model(rp.load_pretrained(tmp_path / "model"))
    manager = lm_eval.tasks.TaskManager(include_defaults=False)
    right = lm_eval.simple_evaluate(model, tasks=[task], num_fewshot=2, task_manager=manager, bootstrap_iters=0)
    assert contexts(benchmark) == [each["arguments"][0][0] for each in right["samples"]["cats"]]


def test_a_group_finds_the_tasks_beside_it_and_leaves_out_the_problems_that_were_trained_on(tmp_path, score):
    write_task(tmp_path, "left", 3), write_task(tmp_path, "right", 9)
    group = {"group": "both", "task": ["left", "right"], "aggregate_metric_list": [{"metric": "acc"}]}
    (tmp_path / "both.yaml").write_text(json.dumps(group))
    (benchmark,) = load(str(tmp_path / "both.yaml"))
    whole = score(benchmark)
    left, right, both = (whole[f"{name}/acc"].mean.value for name in ("left", "right", "both"))
    assert both == pytest.approx((3 * left + 9 * right) / 12)

    rest = score(benchmark, lambda texts: ["left" in each or each == "4 right t" for each in texts])
    shares = [rest[f"{name}/acc"].share_trained_on for name in ("left", "right", "both")]
    assert shares == pytest.approx([1, 1 / 9, 4 / 12]) and rest["left/acc"].mean is None
    assert rest["right/acc"].by_unit.sums.tolist() == np.delete(whole["right/acc"].by_unit.sums, 4).tolist()
    assert {name: each.mean for name, each in score(benchmark, np.char.str_len).items()} == dict.fromkeys(whole)


def test_the_digest_follows_all_that_a_task_asks(tmp_path):
    def digest(example="one", delimiter=" ", limit=None):
        (tmp_path / "common").write_text(f"target_delimiter: {json.dumps(delimiter)}")
        examples = [{"question": example, "options": ["a"], "answer": 0}]
        (tmp_path / "examples.jsonl").write_text(json.dumps(examples[0]))
        files = {"data_files": {"train": str(tmp_path / "cats.jsonl"), "dev": str(tmp_path / "examples.jsonl")}}
        task = write_task(tmp_path, include="common", dataset_kwargs=files, fewshot_split="dev", num_fewshot=1)
        return load(task, limit=limit)[0].digest

    assert digest() == digest() and len({digest(), digest("two"), digest(delimiter="-"), digest(limit=3), None}) == 5


def test_a_tasks_own_python_is_loaded_afresh_after_an_edit_to_its_helper(tmp_path, score, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "cat_task.py").write_text(
        "import cat_helper\n"
        "def docs(data): return data.map(cat_helper.mark)\n"
        "def results(doc, _): return {'acc': doc['mark'] + cat_helper.BONUS}\n"
    )
    task = write_task(
        tmp_path, more="process_docs: !function cat_task.docs\nprocess_results: !function cat_task.results"
    )
    for n in (1, 2):
        (tmp_path / "cat_helper.py").write_text(f"BONUS = {n}\ndef mark(doc): return {{'mark': {n}0}}\n")
        (benchmark,) = load(task)
        assert score(benchmark)["cats/acc"].mean.value == 11 * n and benchmark.digest is None


@pytest.mark.parametrize(("task", "length"), [("ruler_vt", 4096), ("ruler_cwe", 300), ("ruler_fwe", 250)])
def test_a_length_that_ruler_cannot_fill_is_refused(task, length):
    with pytest.raises(rp.RelposError, match="cannot make a prompt"):
        load(task, lengths=(length,))


def test_a_group_of_rulers_tasks_meets_whole_prompts_and_has_an_average_at_any_length(tmp_path, monkeypatch):
    from relpos_jax.evaluation.harness import model, tasks

    def spy(self, batch, *_):
        seen.extend(batch.prompts.values())
        return [""] * len(batch.prompts)

    group = {"group": "both", "task": ["ruler_fwe", "niah_single_1"], "aggregate_metric_list": [{"metric": "4096"}]}
    (tmp_path / "both.yaml").write_text(json.dumps(group))
    run, seen = rp.load_pretrained(write_chat_model(tmp_path / "model", adds=1)), []
    monkeypatch.setattr(model.HarnessModel, "_continue", spy)
    (benchmark,) = load(str(tmp_path / "both.yaml"), run.tokenizer, lengths=(700,), limit=2)
    found = tasks.run_benchmark(benchmark, model.HarnessModel(run, 700), 2)
    assert [each.name for each in found] == ["ruler_fwe/score", "niah_single_1/score", "both/score"]
    assert max(map(len, seen)) > 700 - 50 and [each[0] for each in seen] == [1] * 4


def test_babilong_is_asked_for_its_own_lengths(monkeypatch):
    import datasets

    def stand_in(path, name, split):
        return datasets.Dataset.from_list([{"input": name, "question": "Where?", "target": "here"}])

    monkeypatch.setattr(datasets, "load_dataset", stand_in)
    benchmarks = load("babilong_qa1") + load("babilong_qa1", lengths=(1024, 4096))
    found = [(each.length, each.problems["babilong_qa1"][0][:2]) for each in benchmarks]
    assert found == [(None, "0k"), (1024, "1k"), (4096, "4k")]
    assert all(each.digest for each in benchmarks)
    with pytest.raises(rp.RelposError, match="multiples of 1,024"):
        load("babilong_qa1", lengths=(3000,))


def test_eval_takes_a_task_beside_our_protocols_and_gives_the_harnesss_number(tmp_path, settings, own_task, relpos):
    import lm_eval

    run = rp.train(tmp_path / "run", settings)
    rows = {row["metric"]: row for row in rp.evaluate(tmp_path / "run", {"eval.harness.tasks": [own_task]})}
    expected = lm_eval.simple_evaluate(rp.lm_eval_model(run), tasks=[own_task], bootstrap_iters=0)["results"]["cats"]
    assert rows["cats/acc"]["value"] == pytest.approx(expected["acc,none"]) and "bits_per_byte" in rows
    assert rows["cats/acc"]["low"] < rows["cats/acc"]["value"] and rows["cats/acc"]["note"] == "12 problems."
    assert "cats/acc" in relpos("eval", "--workdir", tmp_path / "run", f"--set=eval.harness.tasks=[{own_task}]").out


def test_a_row_leaves_out_the_problems_that_were_trained_on_and_names_the_step_that_was_scored(tmp_path, settings):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list("abcdefgh "), 80)) + "." for _ in range(8)]
    files = {"corpus/train": texts[:3], "corpus/validation": texts[3:4], "corpus/test": texts[4:5], "asked": texts[2:6]}
    (tmp_path / "corpus").mkdir()
    for name, own in files.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in own))
    settings |= {"data.source": tmp_path / "corpus", "train.steps": 2, "train.checkpoint_every": 1}
    rp.train(tmp_path / "run", settings | {"train.keep_checkpoints": 2})
    for path in (tmp_path / "run/checkpoints/2/manifest").iterdir():
        path.write_text("")

    options = {"doc_to_text": "{{text[:-5]}}", "doc_to_target": "{{text[-5:]}}", "doc_to_choice": None}
    options |= {"output_type": "loglikelihood"}
    tasks = [
        write_task(tmp_path, name, dataset_kwargs={"data_files": str(tmp_path / f"{file}.jsonl")}, **options)
        for name, file in (("some", "asked"), ("all", "corpus/train"))
    ]
    rows = {x["metric"]: x for x in rp.evaluate(tmp_path / "run", {"eval.protocols": [], "eval.harness.tasks": tasks})}
    some, every = rows["some/perplexity"], rows["all/perplexity"]
    assert some["value"] > 1 and "3 problems. 25%" in some["note"] and some["share_trained_on"] == 0.25
    assert (every["value"], every["share_trained_on"]) == (None, 1) and {x["step"] for x in rows.values()} == {1}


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
