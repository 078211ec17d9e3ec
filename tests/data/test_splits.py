"""Test data never reaches training in silence."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relpos_jax import RelposError
from tests.data.files import documents, load, write

ABC = {"train": [b"a"], "validation": [b"b"], "test": [b"c"]}


def named(folder, *names):
    texts = (
        json.dumps({"text": text}) if ".jsonl" in name else text for name, text in zip(names, "abcdefgh", strict=False)
    )
    return write(folder, dict(zip(names, texts, strict=True)))


def numbered(prefix, count):
    return {f"{prefix}{i}.txt": f"document {prefix}{i}" for i in range(count)}


@pytest.mark.parametrize(
    "names",
    [
        ("wiki.train.tokens", "wiki.valid.tokens", "wiki.test.tokens", "README"),
        ("train.jsonl", "eval.jsonl", "test.jsonl"),
        ("train.txt", "dev.txt", "eval.txt"),
        ("training/1.txt", "validation/1.txt", "testing/1.txt"),
        ("train/the-acid-test.txt", "val/night-train.txt", "test/a.txt"),
        ("test_corpus/Train/1", "test_corpus/Dev/1", "test_corpus/held-out/1"),
        ("traindata.jsonl", "valdata.jsonl", "testdata.jsonl"),
        ("StoriesTrain.txt", "StoriesValid.txt", "StoriesTest.txt"),
        ("data/train-00000-of-00001.jsonl", "data/validation-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"),
    ],
)
def test_names_that_give_splits_are_honoured_and_said_to_be(tmp_path, names):
    corpus = load(named(tmp_path, *names))
    assert documents(corpus) == ABC and "split by the files' names" in corpus.describe()


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (("train.txt", "test.txt"), "none for validation"),
        (("train.jsonl", "newstest2014.jsonl"), "none for validation"),
        (("books.jsonl", "web.jsonl", "test.jsonl"), "test.jsonl is named like held-out data"),
        (("training/a", "testing/a"), "none for validation"),
        (("train.txt", "test.txt", "info.txt"), "info.txt is for none"),
        (("train.txt", "test.txt", "a", "b", "c", "d"), "a is for none"),
        (("train.txt", "val.txt", "test.txt", "eval.txt"), "eval.txt is for none"),
    ],
)
def test_names_that_seem_to_give_splits_and_do_not_are_refused(tmp_path, names, message):
    with pytest.raises(RelposError, match=f"{message}.*data.splits"):
        load(named(tmp_path, *names))


@pytest.mark.parametrize("name", ["test.txt", "newstest2014.txt", "valdata.txt", "holdout/1.txt", "evalset.txt"])
def test_a_held_out_name_among_others_is_refused_unless_names_are_ignored_on_purpose(tmp_path, name):
    write(tmp_path, numbered("", 30) | {name: "a test"})
    with pytest.raises(RelposError, match=f"{name} is named like held-out data.*data.splits"):
        load(tmp_path)
    assert sum(map(len, documents(load(tmp_path, splits="hash")).values())) == 31


@pytest.mark.parametrize("name", ["latest", "interval", "device", "contest", "new-testament", "medieval", "value"])
def test_a_name_that_only_holds_such_a_word_is_ordinary(tmp_path, name):
    corpus = load(write(tmp_path, numbered("", 30) | {f"{name}.txt": "some words"}))
    assert "by a hash" in corpus.how and not corpus.warnings


def test_a_backup_inside_a_source_changes_nothing_and_is_counted(tmp_path):
    before = load(write(tmp_path, numbered("", 100)))
    after = load(
        write(tmp_path, numbered("", 100) | {f"backup/{name}": text for name, text in numbered("", 100).items()})
    )
    assert after.fingerprint == before.fingerprint and "100 documents are copies of others" in after.warnings[0]


def test_a_readme_and_a_licence_are_no_part_of_a_corpus(tmp_path):
    alone = load(write(tmp_path, {"corpus.txt": "some text " * 100}))
    beside = load(write(tmp_path, {"README.md": "Read me.", "LICENSE": "Do as you like."}))
    assert documents(beside) == documents(alone) and "2 files such as a README" in beside.describe()


def test_each_splits_files_can_be_named_outright(tmp_path):
    named(tmp_path, "x/test.txt", "y.txt", "z1.txt", "info.txt")
    splits = {"train": "x", "validation": ["y.txt"], "test": "z*.txt"}
    assert documents(load(tmp_path, splits=splits)) == ABC
    with pytest.raises(RelposError, match=r"y\.txt is in both train and validation"):
        load(tmp_path, splits=splits | {"train": "*.txt"})
    with pytest.raises(RelposError, match=r"data\.splits\.test: there is no file"):
        load(tmp_path, splits=splits | {"test": "w.txt"})


def test_the_whole_source_is_not_cut_whatever_its_names_and_size(tmp_path):
    assert documents(load(named(tmp_path, "test.txt", "train.txt"), whole=True)) == {"all": [b"a", b"b"]}


@pytest.mark.parametrize("pattern", ["", "**/*.txt"])
@pytest.mark.parametrize(("link", "target"), [("latest", "v1"), ("v1/loop", ".."), ("0.txt", "v1/5.txt")])
def test_a_link_adds_no_document_and_moves_none(tmp_path, link, target, pattern):
    before = documents(load(write(tmp_path, numbered("v1/", 100)) / pattern))
    (tmp_path / link).symlink_to(target)
    assert documents(load(tmp_path / pattern)) == before


def test_a_links_name_can_give_a_split_but_one_file_cannot_have_two(tmp_path):
    named(tmp_path, "0/a", "1/a", "2/a")
    for target, split in enumerate(ABC):
        (tmp_path / split).symlink_to(str(target))
    assert documents(load(tmp_path)) == ABC
    (tmp_path / "test" / "b").symlink_to("../0/a")
    with pytest.raises(RelposError, match="are one file, named for different splits"):
        load(tmp_path)


@pytest.mark.parametrize("pattern", ["", "*/*.txt"])
def test_documents_keep_their_split_when_a_second_subfolder_is_added(tmp_path, pattern):
    before = documents(load(write(tmp_path, numbered("a/", 200)) / pattern))
    after = documents(load(write(tmp_path, numbered("b/", 200)) / pattern))
    assert all(set(before[split]) <= set(after[split]) for split in before)


def test_copies_of_held_out_documents_are_left_out_of_training_and_counted(tmp_path):
    corpus = load(write(tmp_path, {"train/1": "a", "train/2": "c \n", "train/3": "e", "val/1": "c", "test/1": "a"}))
    assert documents(corpus) == {"train": [b"e"], "validation": [b"c"], "test": [b"a"]}
    assert "2 documents are copies of others, and are left out of training" in corpus.warnings[0]


FOLDERS = st.lists(st.sampled_from(["a", "b", "train", "test", "val", "training", "eval", "backup"]), max_size=2)
FILES = st.sampled_from(
    ["1.txt", "2.txt", "3.txt", "4.txt", "train.txt", "test.txt", "dev.txt", "x.test.txt", "testdata.txt"]
)
LAYOUTS = st.dictionaries(st.tuples(FOLDERS.map(tuple), FILES), st.integers(0, 60), min_size=2, max_size=12)
LINKS = st.lists(st.tuples(st.sampled_from(["latest", "a/up", "test/more", "val"]), st.integers(0, 99)), max_size=2)


@settings(max_examples=300)
@given(layout=LAYOUTS, links=LINKS, one_tree=st.booleans())
def test_in_any_layout_no_scored_document_is_trained_on(layout, links, one_tree):
    with tempfile.TemporaryDirectory() as folder:
        # Each text is one letter over and over, so that a part of one can be told too.
        texts = {
            Path(*parts[:1] if one_tree else (), *parts[1:], name): chr(48 + n) * 40
            for (parts, name), n in layout.items()
        }
        root = write(Path(folder), texts)
        paths = [root, *sorted(root.rglob("*"))]
        for name, target in links:
            if (root / name).parent.is_dir() and not (root / name).exists():
                (root / name).symlink_to(paths[target % len(paths)])
        try:
            corpus = load(root)
        except RelposError as refusal:
            assert any(cause in str(refusal) for cause in ("named for", "named like", "too short"))
            return
        letters = {split: [x[0] for x in found] for split, found in documents(corpus).items()}
        assert set().union(*letters.values()) == {ord(text[0]) for text in texts.values()}  # No text is lost.
        if "by bytes" in corpus.how:  # A document may be cut in two, but no part of it is there twice.
            assert sum(map(len, corpus.splits.values())) == 40 * len(set(texts.values()))
        else:
            assert not {*letters["train"]} & {*letters["validation"], *letters["test"]}
        for path, text in texts.items():
            if path.parts[0].startswith("test") and len({each.parts[0] for each in texts}) > 1:
                assert ord(text[0]) not in letters["train"]
