import json

import numpy as np
import pytest
import tokenizers

import relpos_jax as rp
from relpos_jax.data import tokenizers as ours
from relpos_jax.data.config import DataConfig
from relpos_jax.data.dataset import open_dataset
from relpos_jax.data.tokenizer_files import in_the_older_form
from tests.data.files import load, write
from tests.data.tokenizer_shapes import SHAPES
from tests.helpers import unpack
from tests.jobs import flags, read_csv
from tests.programs import keep_programs  # noqa: F401

TEXT = "It's  café —  東京 <|endoftext|> 🙂\n\n\tto be or not " * 40


@pytest.fixture(scope="module")
def gpt2():
    try:
        return ours.load_tokenizer("openai-community/gpt2")
    except rp.RelposError as error:
        pytest.skip(f"GPT-2's tokenizer is out of reach: {error}")


def encode(tokenizer, text):
    parts = list(tokenizer.encode([text.encode()]))
    assert not any(part.change for part in parts)
    return np.concatenate([part.ids for part in parts]), np.concatenate([part.widths for part in parts])


def by_the_library(tokenizer, text):
    return tokenizers.Tokenizer.from_str(tokenizer.definition).encode(text, add_special_tokens=False).ids


def test_gpt2_in_pieces_gives_the_librarys_tokens_and_their_bytes(gpt2, monkeypatch):
    monkeypatch.setattr(ours, "_PIECE", 100)
    ids, widths = encode(gpt2, TEXT)
    assert ids.tolist() == by_the_library(gpt2, TEXT)
    assert widths.sum() == len(TEXT.encode()) and gpt2.decode(ids[:3].tolist()) == TEXT[: widths[:3].sum()]


def test_a_single_file_is_cut_between_characters_and_loses_no_byte(gpt2, tmp_path):
    (tmp_path / "a.txt").write_text("東京🙂" * 101, "utf-8")
    corpus = open_dataset(DataConfig(source=str(tmp_path / "a.txt")), gpt2)
    assert sum(split.count_bytes() for split in corpus.splits.values()) == 1010


def test_a_run_keeps_its_tokenizer_and_counts_bits_by_bytes(tmp_path, corpus, relpos):
    (tmp_path / "own.json").write_text(load(corpus, tokenizer="bpe:270").tokenizer.definition)
    changes = {"data.tokenizer": tmp_path / "own.json", "train.steps": 1}
    relpos("train", "--workdir", tmp_path / "run", *flags(corpus, changes))
    (tmp_path / "own.json").unlink()
    relpos("eval", "--workdir", tmp_path / "run")
    bits, perplexity = read_csv(tmp_path / "run" / "results.csv")
    test_bytes = corpus.stat().st_size - corpus.stat().st_size * 95 // 100
    total_bits = np.log2(float(perplexity["value"])) * int(bits["tokens"])
    assert total_bits / float(bits["value"]) == pytest.approx(test_bytes) and int(bits["tokens"]) < test_bytes / 2


SPACE_ADDING = ["prepend", "metaspace first", "metaspace always", "prefix space"]


def shaped(name):
    return ours.load_tokenizer(name, json.dumps(SHAPES[name]))


@pytest.mark.parametrize("text", [" the <unk> river", "<s>cat</s><s> cat  é\n</s>", "cat " * 300, "\n\ncat\ncat"])
@pytest.mark.parametrize("shape", SPACE_ADDING)
def test_a_tokenizer_that_adds_spaces_gives_the_librarys_tokens_and_the_texts_bytes(monkeypatch, shape, text):
    monkeypatch.setattr(ours, "_PIECE", 100)
    ids, widths = encode(tokenizer := shaped(shape), text)
    assert ids.tolist() == by_the_library(tokenizer, text) and widths.sum() == len(text.encode()) and widths.min() >= 0


def test_a_long_document_gains_no_tokens_where_it_is_cut():
    ids, _ = encode(tokenizer := shaped("prepend"), " ".join(["cat"] * 50_000))
    assert len(ids) == 50_000 * len(by_the_library(tokenizer, "cat"))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_continuation_keeps_its_first_space(shape):
    tokenizer = shaped(shape)
    prompt, whole = (encode(tokenizer, text)[0].tolist() for text in ("cat", "cat comes in"))
    assert tokenizer.decode(whole[len(prompt) :]) == " comes in"


@pytest.mark.parametrize("shape", SHAPES)
def test_a_file_that_the_newer_library_wrote_gives_the_same_tokens_in_the_older_form(tmp_path, shape):
    written = json.loads((unpack("1-splits", tmp_path) / "tokenizers.json").read_text("utf-8"))[shape]
    for definition in (written, in_the_older_form(written)):
        tokenizer = ours.load_tokenizer(shape, json.dumps(definition))
        assert encode(tokenizer, TEXT + "</s>cat")[0].tolist() == by_the_library(shaped(shape), TEXT + "</s>cat")


@pytest.mark.parametrize(
    ("normalizer", "character", "named", "changed"),
    [
        ({"type": "NFC"}, "\u2126", r"U\+2126 OHM SIGN", 3),
        ({"type": "Replace", "pattern": {"String": "\x04"}, "content": ""}, "\x04", r"'\\x04' \(U\+0004", 1),
        ({"type": "Lowercase"}, "C", "LATIN CAPITAL LETTER C", 1),
    ],
)
def test_a_character_that_a_tokenizer_changes_is_named_or_else_counted(tmp_path, normalizer, character, named, changed):
    files = {f"texts/{i}.txt": f"a cat of {i} " * 9 for i in range(40)} | {"texts/7.txt": f"a 50 {character} cat"}
    write(tmp_path, files | {"t.json": json.dumps(SHAPES["byte level"] | {"normalizer": normalizer})})
    options = {"tokenizer": str(tmp_path / "t.json")}
    with pytest.raises(rp.RelposError, match=f"loses part of the text of 7.txt .*{named}.*data.allow_changed_text"):
        load(tmp_path / "texts", **options)
    corpus, size = load(tmp_path / "texts", allow_changed_text=True, **options), len("".join(files.values()).encode())
    assert f"changes or drops {changed} of its {size:,} bytes" in corpus.warnings[0]
    assert sum(split.count_bytes() for split in corpus.splits.values()) == size
