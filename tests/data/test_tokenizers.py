import json

import numpy as np
import pytest
import tokenizers

import relpos_jax as rp
from relpos_jax.data import tokenizers as ours
from relpos_jax.data.config import DataConfig
from relpos_jax.data.dataset import open_dataset
from tests.jobs import flags, read_csv

TEXT = "It's  café —  東京 <|endoftext|> 🙂\n\n\tto be or not " * 40


@pytest.fixture(scope="module")
def gpt2():
    try:
        return ours.load_tokenizer("openai-community/gpt2")
    except rp.RelposError as error:
        pytest.skip(f"GPT-2's tokenizer is out of reach: {error}")


def test_gpt2_in_pieces_gives_the_librarys_tokens_and_their_bytes(gpt2, monkeypatch):
    monkeypatch.setattr(ours, "_PIECE", 100)
    ids, widths = map(np.concatenate, zip(*gpt2.encode([TEXT.encode()]), strict=True))
    assert ids.tolist() == tokenizers.Tokenizer.from_str(gpt2.definition).compile().encode(TEXT).ids
    assert widths.sum() == len(TEXT.encode()) and gpt2.decode(ids[:3].tolist()) == TEXT[: widths[:3].sum()]


def test_a_single_file_is_cut_between_characters_and_loses_no_byte(gpt2, tmp_path):
    (tmp_path / "a.txt").write_text("東京🙂" * 101, "utf-8")
    corpus = open_dataset(DataConfig(source=str(tmp_path / "a.txt")), gpt2)
    assert sum(split.count_bytes() for split in corpus.splits.values()) == 1010


def test_a_run_keeps_its_tokenizer_and_counts_bits_by_bytes(gpt2, tmp_path, corpus, relpos):
    (tmp_path / "gpt2.json").write_text(gpt2.definition)
    changes = {"data.tokenizer": tmp_path / "gpt2.json", "train.steps": 1, "eval.batch_size": 1}
    relpos("train", "--workdir", tmp_path / "run", *flags(corpus, changes))
    (tmp_path / "gpt2.json").unlink()
    relpos("eval", "--workdir", tmp_path / "run")
    bits, perplexity = read_csv(tmp_path / "run" / "results.csv")
    test_bytes = corpus.stat().st_size - corpus.stat().st_size * 95 // 100
    total_bits = np.log2(float(perplexity["value"])) * int(bits["tokens"])
    assert total_bits / float(bits["value"]) == pytest.approx(test_bytes) and int(bits["tokens"]) < test_bytes / 2


def test_a_tokenizer_that_loses_text_is_refused(gpt2):
    lossy = json.dumps(json.loads(gpt2.definition) | {"normalizer": {"type": "Lowercase"}})
    with pytest.raises(rp.RelposError, match="loses part of the text"):
        list(ours.load_tokenizer("lossy", lossy).encode([b"Capital"]))
