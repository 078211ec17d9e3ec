"""Text and token files agree on where a document ends, and a new model learns that end."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relpos_jax as rp
from relpos_jax import storage
from relpos_jax.data.config import DataConfig
from relpos_jax.data.dataset import check_vocabulary
from relpos_jax.data.ends import Marks
from relpos_jax.data.shards.write import write_shards
from relpos_jax.data.tokenizers import load_tokenizer
from tests.data.files import load, write, write_documents
from tests.data.tokenizer_shapes import SHAPES

LLAMA, QWEN = ("<unk>", "<s>", "</s>"), ("<|endoftext|>", "<|im_start|>", "<|im_end|>")


def write_tokenizer(folder, names=LLAMA, spare=None):
    """The special tokens with these `names` have the ids 0, 1 and 2."""
    text = json.dumps(SHAPES["byte level"])
    for old, new in zip(LLAMA, names, strict=True):
        text = text.replace(old, new)
    parts = json.loads(text)
    if spare:
        parts["added_tokens"].append(parts["added_tokens"][0] | {"id": 261, "content": spare})
    return str(write(folder, {"tokenizer.json": json.dumps(parts)}) / "tokenizer.json")


def texts_of(corpus):
    split = corpus.splits["all"]
    return [corpus.tokenizer.decode(each.tolist()) for each in np.split(split.tokens[:], split.ends[:-1])]


def as_records(texts):
    return "".join(json.dumps({"text": each}) + "\n" for each in texts)


@given(ids=st.lists(st.integers(0, 4), max_size=20), cuts=st.lists(st.integers(0, 20), max_size=4))
def test_the_documents_do_not_depend_on_how_the_tokens_are_chunked(ids, cuts):
    def documents(parts):
        found = []
        for opens, part, own in Marks(frozenset({0}), frozenset({1, 2})).cut((part, part) for part in parts):
            found += [[]] * opens
            found[-1] = found[-1] + part[own].tolist()
        return found

    whole = documents([np.array(ids, int)])
    assert documents(np.split(np.array(ids, int), sorted(cuts))) == whole
    assert [x for each in whole for x in each if x > 2] == [x for x in ids if x > 2]


@pytest.mark.parametrize(
    ("names", "file", "content"),
    [
        (QWEN, "a.jsonl", as_records(["one<|endoftext|>", "two<|endoftext|>"])),
        (QWEN, "a.jsonl", as_records(["<|endoftext|>one<|endoftext|>two"])),
        (QWEN, "a.txt", "one<|endoftext|>two<|endoftext|>"),
        (LLAMA, "a.jsonl", as_records(["<s>one</s>", "two</s></s>"])),
        (LLAMA, "a.txt", "one</s>two</s>"),
    ],
)
def test_a_start_or_end_token_in_the_text_is_neither_scored_nor_counted_as_bytes(tmp_path, names, file, content):
    corpus = load(write(tmp_path, {file: content}) / file, whole=True, tokenizer=write_tokenizer(tmp_path, names))
    assert texts_of(corpus) == ["one", "two"] and corpus.splits["all"].count_bytes() == 6


@pytest.mark.parametrize(
    ("names", "separator", "turn", "options"),
    [
        (QWEN, "<|endoftext|>", "<|im_start|>{}<|im_end|>", {"prime": 0, "eos": (2, 0)}),
        (QWEN, "<|endoftext|>", "{}<|im_start|>a<|im_end|>", {"prime": 1, "eos": (2,)}),
        (LLAMA, "<s>", "[{}] a</s>", {}),
    ],
)
def test_a_chat_is_one_document_as_text_and_in_token_files(tmp_path, names, separator, turn, options):
    options = options | {"tokenizer": write_tokenizer(tmp_path, names)}
    chats = [turn.format(i) + turn.format("b") for i in range(60)]
    ids = load_tokenizer(options["tokenizer"]).plain_ids("".join(separator + each for each in chats), False)
    write(tmp_path, {"a.jsonl": as_records(chats), "a.bin": np.array(ids, "<u2").tobytes()})
    for name in ("a.jsonl", "a.bin"):
        assert texts_of(load(tmp_path / name, whole=True, **options)) == chats

    write_shards(DataConfig(source=str(tmp_path / "a.jsonl"), **options), storage.resolve(tmp_path / "shards"), 999)
    text, shards = (load(tmp_path / name, **options) for name in ("a.jsonl", "shards"))
    np.testing.assert_equal(*(each.training_batch(0, 0, np.arange(2), 2, 99) for each in (text, shards)))


def test_token_files_with_one_bos_are_cut_at_each_eos(tmp_path):
    tokenizer = write_tokenizer(tmp_path)
    np.save(tmp_path / "a.npy", load_tokenizer(tokenizer).plain_ids("<s>one</s>two</s>", False))
    assert texts_of(load(tmp_path / "a.npy", whole=True, tokenizer=tokenizer)) == ["one", "two"]


@pytest.mark.parametrize(
    ("names", "eos", "stops"),
    [(QWEN, None, (0,)), (LLAMA, None, (2,)), (LLAMA, (), ()), (("<unk>", "<s>", "<pad>"), None, (1,))],
)
def test_training_predicts_the_tokenizers_eos_unless_another_is_set(tmp_path, names, eos, stops):
    corpus = load(write_documents(tmp_path / "a.jsonl"), tokenizer=write_tokenizer(tmp_path, names), eos=eos)
    targets = corpus.training_batch(0, 0, np.arange(2), 2, 99).targets
    assert corpus.tokenizer.ends.stops == stops == tuple(set(targets[targets < 3].tolist()))


def test_a_prompt_has_the_start_token_of_training_in_place_of_a_bos_that_it_spells(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path))
    assert tokenizer.decode(tokenizer.prompt_ids("<s>cat")) == tokenizer.decode(tokenizer.prompt_ids("cat")) == "\ncat"


@pytest.mark.parametrize("source", ["a.txt", "a.npy"])
def test_a_model_may_lack_a_row_for_an_added_token_unless_the_data_has_it(tmp_path, source):
    tokenizer = write_tokenizer(tmp_path, spare="<picture>")

    def corpus(text):
        np.save(write(tmp_path, {"a.txt": text}) / "a.npy", load_tokenizer(tokenizer).plain_ids(text, False))
        return load(tmp_path / source, whole=True, tokenizer=tokenizer)

    check_vocabulary(corpus("a cat"), 261)
    with pytest.raises(rp.RelposError, match="vocab_size is 260, but the tokenizer has 262 ids"):
        check_vocabulary(corpus("a cat"), 260)
    with pytest.raises(rp.RelposError, match="has the token '<picture>', whose id is 261"):
        check_vocabulary(corpus("a <picture> of a cat"), 261)
