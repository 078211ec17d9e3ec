"""A pretrained model keeps its own start and end tokens, and its length, through tuning and generation."""

import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.config import parse
from relpos_jax.config.resolve import resolve
from relpos_jax.data.dataset import open_dataset
from relpos_jax.runs.base_models import open_base_model
from tests.data.files import write_documents
from tests.pretrained.folders import write_llama, write_llama_with_tokenizer
from tests.programs import keep_programs  # noqa: F401

BOS, EOS = 1, 2


@pytest.fixture
def tuning(tmp_path):
    model, documents = write_llama_with_tokenizer(tmp_path / "llama"), write_documents(tmp_path / "text.jsonl")
    return {"init_from": model, "data.source": documents, "train.batch_size": 4, "mesh.data": 1}


def test_tuning_predicts_the_end_of_each_document_and_scoring_does_not(tuning):
    corpus = open_dataset(resolve(parse.read(tuning), open_base_model).data)
    batch = corpus.training_batch(0, 0, np.arange(4), 4, 200)
    is_last = np.diff(batch.document_ids, axis=1) != 0
    assert is_last.any() and ((batch.targets[:, :-1] == EOS) == is_last).all()
    assert ((batch.inputs[:, 1:] == BOS) == is_last).all() and EOS not in corpus.splits["test"].tokens


def test_a_tuned_model_ends_its_documents_and_generation_stops_there(tmp_path, tuning, relpos):
    run = rp.train(tmp_path / "run", tuning | {"train.steps": 150, "train.learning_rate": 0.03})
    prompt = "be not to or be to 0.12"
    drawn = rp.generate(run.model, run.variables, run.encode(prompt)[None], 12, window=16).tokens[0].tolist()
    assert run.encode_prompt(prompt)[0] == BOS  # It was tuned with one, though its tokenizer adds none.
    assert run.stop_tokens == (EOS,) and EOS in drawn[:2] and set(drawn[drawn.index(EOS) :]) != {EOS}
    assert run.generate(prompt, 12) == run.decode(drawn[: drawn.index(EOS)])
    printed = relpos("generate", "--workdir", tmp_path / "run", "--prompt", prompt, "--temperature=0")
    assert printed.out == prompt + run.generate(prompt, 12) + "\n"


def test_a_prompt_that_starts_with_bos_gets_no_second(tuning):
    run = rp.load_pretrained(tuning["init_from"])
    assert run.encode("<s>cat").tolist() == run.encode("cat").tolist() and run.encode("cat")[0] == BOS


def test_the_start_token_is_the_one_that_the_tokenizer_adds(tmp_path):
    assert rp.load_pretrained(write_llama_with_tokenizer(tmp_path / "a", adds=1, bos_token_id=0)).encode("")[0] == 1
    assert rp.load_pretrained(write_llama_with_tokenizer(tmp_path / "b", bos_token_id=0)).encode("")[0] == 0


@pytest.mark.parametrize("adds", [None, BOS])
def test_a_pretrained_model_gets_a_bos_before_a_prompt_only_if_its_tokenizer_adds_one(tmp_path, adds):
    run = rp.load_pretrained(write_llama_with_tokenizer(tmp_path / "llama", adds=adds))
    assert run.encode_prompt("cat").tolist() == run.encode("cat")[adds is None :].tolist()
    assert (
        run.encode_prompt("").tolist() == [BOS] and run.encode_prompt("<s>cat").tolist() == run.encode("cat").tolist()
    )


def test_max_sequence_length_is_read_as_vicuna_means_it(tmp_path):
    plain = write_llama(tmp_path / "plain", max_sequence_length=16)
    scaled = write_llama(tmp_path / "scaled", max_sequence_length=64, rope_scaling={"type": "linear", "factor": 4})
    assert [rp.load_pretrained(each).context_length for each in (plain, scaled)] == [16, 64]


def test_tuning_says_that_the_configs_dropout_is_not_taken(tmp_path, tuning, warned):
    write_llama_with_tokenizer(tuning["init_from"], attention_dropout=0.1)
    rp.train(tmp_path / "run", tuning | {"train.steps": 1})
    assert "(attention_dropout = 0.1) is not taken" in warned()
