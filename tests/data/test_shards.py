"""Token files give what the same documents give as text."""

import io
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relpos_jax as rp
from relpos_jax import storage
from relpos_jax.data.shards import files
from tests.data.files import load, write, write_documents
from tests.data.tokenizer_shapes import SHAPES
from tests.jobs import losses

EOS = 2  # </s>


def as_npy(ids, dtype="<u2"):
    np.save(content := io.BytesIO(), np.asarray(ids, dtype))
    return content.getvalue()


def as_bare(ids):
    return np.asarray(ids, "<u2").tobytes()


def as_llm_c(ids, magic=20240520, version=1):
    return np.array([magic, version, len(ids), *[0] * 253], "<i4").tobytes() + as_bare(ids)


FORMATS = {"npy": as_npy, "wide.npy": lambda ids: as_npy(ids, ">i8"), "bin": as_bare, "llmc.bin": as_llm_c}


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = write(
        tmp_path_factory.mktemp("shapes"), {f"{i}.json": json.dumps(x) for i, x in enumerate(SHAPES.values())}
    )
    return {shape: str(folder / f"{i}.json") for i, shape in enumerate(SHAPES)}


def as_shards(corpus, folder, suffix="bin", eos_first=True, cuts=3, splits=("train", "validation", "test")):
    """Each split in several files, which are cut within documents."""
    for name in splits:
        split = corpus.splits[name]
        ids = np.insert(split.tokens, split.ends - eos_first * split.document_lengths(), EOS)
        parts = np.array_split(ids, cuts)
        write(folder, {f"x_{name}_{i}.{suffix}": FORMATS[suffix](part) for i, part in enumerate(parts)})
    return folder


@settings(max_examples=20)
@given(
    shape=st.sampled_from(list(SHAPES)),
    suffix=st.sampled_from(list(FORMATS)),
    eos_first=st.booleans(),
    cuts=st.integers(1, 9),
    options=st.fixed_dictionaries(
        {},
        optional={
            "shuffle": st.booleans(),
            "random_windows": st.booleans(),
            "eos": st.just((EOS,)),
            "prime": st.just(1),
        },
    ),
    step=st.integers(0, 300),
    near=st.sampled_from([0, 4096]),
)
def test_batches_and_bytes_are_those_of_the_text(tmp_path_factory, tokenizers, shape, options, step, near, **form):
    folder, options = tmp_path_factory.mktemp("shards"), options | {"tokenizer": tokenizers[shape]}
    text = load(write_documents(folder / "text.jsonl"), **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_NEAR", near)
        patch.setattr(files, "_BLOCK", 13)
        patch.setattr(files, "_BLOCKS_AT_A_TIME", 7)
        shards = load(as_shards(text, folder / "shards", **form), **options)
        np.testing.assert_equal(*(each.training_batch(3, step, np.array([0, 2]), 3, 40) for each in (text, shards)))
        for name in text.splits:
            ours, expected = (each.splits[name].head(step + 1) for each in (shards, text))
            np.testing.assert_equal(ours.read(np.arange(500)[None]), expected.read(np.arange(500)[None]))
            assert ours.count_bytes() == expected.count_bytes()
        assert shards.trained_on.passages.tolist() == text.trained_on.passages.tolist()


@pytest.mark.jobs
@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:270", "byte level"])
def test_the_command_writes_shards_that_train_and_score_as_the_text(tmp_path, settings, relpos, tokenizers, tokenizer):
    text, tokenizer = write_documents(tmp_path / "text.jsonl", words=12), tokenizers.get(tokenizer, tokenizer)
    command = ["tokenize", f"--set=data.source={text}", f"--set=data.tokenizer={tokenizer}", "--shard-tokens=999"]
    relpos(*command, "--output", tmp_path / "shards")
    assert "is not empty" in relpos(*command, "--output", tmp_path / "shards", status=2).err
    its_own = tokenizer if tokenizer == "bytes" else tmp_path / "shards/tokenizer.json"
    settings |= {"eval.protocols": ["chunked", "memory"]}
    rp.train(tmp_path / "a", settings | {"data.source": text, "data.tokenizer": tokenizer})
    rp.train(tmp_path / "b", settings | {"data.source": tmp_path / "shards/*.bin", "data.tokenizer": its_own})
    assert losses(tmp_path / "a") == losses(tmp_path / "b")
    assert [row["value"] for row in rp.evaluate(tmp_path / "a")] == [
        row["value"] for row in rp.evaluate(tmp_path / "b")
    ]
    assert rp.evaluate(tmp_path / "b", {"eval.source": text})[0]["note"].endswith("trained on, and are left out.")

    with pytest.raises(rp.RelposError, match="not of the tokenizer"):
        load(tmp_path / "shards", tokenizer=tokenizers["prepend"])
    manifest = tmp_path / "shards/shards.json"
    manifest.write_text(manifest.read_text().replace("true", "false"))
    with pytest.raises(rp.RelposError, match="unfinished"):
        load(tmp_path / "shards", tokenizer=str(its_own))
    relpos(*command, "--output", tmp_path / "shards")


def test_with_no_test_split_validation_is_scored_and_said_to_be(tmp_path, settings):
    ids = np.random.default_rng(0).integers(0, 256, 900)
    write(tmp_path, {"data/train.bin": as_bare(ids[:800]), "data/val.bin": as_bare(ids[800:]), "data/prepare.py": ""})
    rp.train(tmp_path / "run", settings | {"data.source": tmp_path / "data"})
    row, _ = rp.evaluate(tmp_path / "run")
    assert (row["split"], row["tokens"]) == ("validation", 100)
    with pytest.raises(rp.RelposError, match="has no test split"):
        rp.evaluate(tmp_path / "run", {"eval.split": "test"})
    named = load(tmp_path / "data", splits={"train": "val.bin", "validation": "train.bin"})
    assert {name: len(split) for name, split in named.splits.items()} == {"train": 100, "validation": 800}


@pytest.mark.parametrize("count", [1, 400])
def test_files_with_no_split_in_their_names_are_split_with_no_document_on_two_sides(tmp_path, count):
    documents = np.random.default_rng(0).integers(1, 256, (count, 4000 // count))
    ids = np.pad(np.tile(documents, (1 + (count > 1), 1)), ((0, 0), (0, 1))).ravel()
    splits = load(write(tmp_path, {"a.npy": as_npy(ids)}), eos=(0,)).splits
    assert sum(map(len, splits.values())) == np.count_nonzero(ids) and len(splits["test"]) / len(ids) < 0.1
    assert not any(splits[name].copies_in(splits["train"]).any() for name in ("validation", "test"))


def test_a_copy_of_a_held_out_document_is_not_trained_on(tmp_path):
    corpus = load(write(tmp_path, {"train.bin": as_bare([5, 6, 0, 7, 8, 0, 9]), "val.bin": as_bare([7, 8])}), eos=(0,))
    assert corpus.splits["train"].tokens[:].tolist() == [5, 6, 9] and "1 documents are copies" in corpus.warnings[0]


def test_the_index_is_kept_and_made_again_for_a_changed_file_or_after_damage(tmp_path, monkeypatch):
    write(tmp_path, {"train.bin": as_bare(range(99)), "val.bin": as_bare([7, 8])})
    first = load(tmp_path)
    with monkeypatch.context() as patch:
        patch.delattr(files.TokenFiles, "in_chunks")
        assert load(tmp_path).fingerprint == first.fingerprint
    for path in storage.cache_folder("shards").glob("*.npz"):
        path.write_bytes(path.read_bytes()[:-99])
    assert load(tmp_path).fingerprint == first.fingerprint
    assert load(write(tmp_path, {"train.bin": as_bare(range(50))})).fingerprint != first.fingerprint
    with pytest.raises(rp.RelposError, match=r"train\.bin can no longer be read"):
        first.splits["train"].tokens[:]


GOOD = list(range(200))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train.bin", as_llm_c(GOOD)[:-2], "is cut short: 200 tokens need 1,424 bytes, and it has 1,422"),
        ("train.bin", as_llm_c(GOOD)[:500], "is cut short"),
        ("train.bin", as_llm_c(GOOD) + b"ab", "has more than its header says"),
        ("train.bin", as_llm_c(GOOD, magic=20240521), "has a wrong header"),
        ("train.bin", as_llm_c(GOOD, version=2), "has a wrong header"),
        ("train.bin", as_bare(GOOD)[:-1], "is cut short"),
        ("train.bin", b"", "is empty"),
        ("train.bin", as_bare([*GOOD, 256]), "holds the id 256 as token 200, but the tokenizer bytes has 256"),
        ("train.npy", as_npy([1, -1], "i4"), "holds the id -1"),
        ("train.npy", as_npy(GOOD)[:-2], "is cut short"),
        ("train.npy", as_npy(GOOD)[:30], "has a wrong header"),
        ("train.npy", as_npy(GOOD, "f4"), "must hold one axis of token ids, not float32"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name(tmp_path, name, content, message):
    with pytest.raises(rp.RelposError, match=f"{name} {message}"):
        load(write(tmp_path, {name: content, "val.bin": as_bare([1, 2])}))


def test_a_stray_token_file_among_texts_is_refused(tmp_path):
    with pytest.raises(rp.RelposError, match=r"both token files, such as weights\.npy, and others"):
        load(write(tmp_path, {"a.txt": "text", "weights.npy": as_npy(GOOD)}))
