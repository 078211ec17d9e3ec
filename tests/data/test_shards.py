"""Token files give what the same documents give as text."""

import io
import json
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relpos_jax as rp
from relpos_jax import locks, storage
from relpos_jax.data.config import DataConfig
from relpos_jax.data.shards import files
from relpos_jax.data.shards.write import write_shards
from tests.data.files import documents, load, write, write_documents
from tests.data.tokenizer_shapes import SHAPES
from tests.jobs import losses
from tests.programs import keep_programs  # noqa: F401

EOS = 2  # </s>


def as_npy(ids, dtype="<u2"):
    np.save(content := io.BytesIO(), np.asarray(ids, dtype))
    return content.getvalue()


def as_bare(ids):
    return np.asarray(ids, "<u2").tobytes()


def as_llm_c(ids, magic=20240520, version=1):
    return np.array([magic, version, len(ids), *[0] * 253], "<i4").tobytes() + as_bare(ids)


FORMATS = {"npy": as_npy, "wide.npy": lambda ids: as_npy(ids, ">i8"), "bin": as_bare, "llmc.bin": as_llm_c}
FORMATS["bare.npy"] = as_bare


@pytest.fixture(scope="module")
def tokenizers(tmp_path_factory):
    folder = write(
        tmp_path_factory.mktemp("shapes"), {f"{i}.json": json.dumps(x) for i, x in enumerate(SHAPES.values())}
    )
    return {shape: str(folder / f"{i}.json") for i, shape in enumerate(SHAPES)}


def as_shards(corpus, folder, suffix="bin", eos_first=True, cuts=3, splits=("train", "validation", "test")):
    """Writes each split in several files, which are cut within documents."""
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
    rows = np.random.default_rng(0).integers(1, 256, (count, 4000 // count))
    ids = np.pad(np.tile(rows, (1 + (count > 1), 1)), ((0, 0), (0, 1))).ravel()
    splits = load(write(tmp_path, {"a.npy": as_npy(ids)}), eos=(0,)).splits
    assert sum(map(len, splits.values())) == np.count_nonzero(ids) and len(splits["test"]) / len(ids) < 0.1
    assert not any(np.isin(splits[x].digests(), splits["train"].digests()).any() for x in ("validation", "test"))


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
        ("train.bin", np.array(GOOD, "<u4").tobytes(), "has no header, and as uint16 every second id is 0"),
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


def tokens_of(source, **options):
    return load(source, whole=True, **options).splits["all"].tokens[:].tolist()


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "int64"])
def test_bare_ids_are_of_the_type_that_is_set_and_a_header_may_not_contradict_that(tmp_path, dtype):
    write(
        tmp_path,
        {"dolma/part-0.npy": np.array(GOOD, dtype).tobytes(), "dolma/part-0.csv.gz": "", "a.npy": as_npy(GOOD)},
    )
    assert tokens_of(tmp_path / "dolma", dtype=dtype) == GOOD
    with pytest.raises(rp.RelposError, match=f"data.dtype is {dtype}, but .*a.npy says that the ids are uint16"):
        tokens_of(tmp_path / "a.npy", dtype=dtype)


def test_megatrons_index_gives_the_type_and_the_documents(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK", 3)
    monkeypatch.setattr(files, "_BLOCKS_AT_A_TIME", 1)
    sizes, firsts = np.array([2, 1, 4, 1], "<i4"), np.array([0, 2, 3, 4], "<i8")
    places = 4 * (np.cumsum(sizes, dtype="<i8") - sizes)
    idx = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 4, 4, 4) + sizes.tobytes() + places.tobytes() + firsts.tobytes()
    split = load(write(tmp_path, {"a.bin": np.arange(8, dtype="<i4").tobytes(), "a.idx": idx}), whole=True).splits[
        "all"
    ]
    assert (split.tokens[:].tolist(), split.ends.tolist()) == (list(range(8)), [3, 7, 8])
    with pytest.raises(rp.RelposError, match=r"a\.idx is not a whole index"):
        load(write(tmp_path, {"a.idx": idx[:-1]}))


@pytest.mark.parametrize("name", ["part_{}.bin", "{}/ids.bin", "part-{}-of-12.npy"])
def test_numbered_files_are_read_in_the_order_of_their_numbers(tmp_path, name):
    assert tokens_of(write(tmp_path, {name.format(i): as_bare([i]) for i in range(12)})) == list(range(12))


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        (["a_0.bin", "a_1.bin", "a_3.bin"], 2),
        (["part-000-00000.npy", "part-002-00000.npy"], 1),
        (["a-1-of-3.bin", "a-2-of-3.bin"], 3),
        (["books_2012.bin", "books_2019.bin"], None),
    ],
)
def test_a_gap_in_a_series_of_files_is_refused(tmp_path, names, missing):
    write(tmp_path, dict.fromkeys(names, as_bare([7])))
    if missing is None:
        assert tokens_of(tmp_path) == [7, 7]
    else:
        with pytest.raises(rp.RelposError, match=f"number {missing} is missing"):
            tokens_of(tmp_path)


def test_a_glob_or_a_list_may_leave_files_out(tmp_path):
    write(tmp_path, {f"a_{i}.bin": as_bare([i]) for i in (0, 1, 2, 4, 5)})
    assert tokens_of(tmp_path / "a_[02].bin") == [0, 2]
    assert tokens_of(tmp_path, splits={"train": ["a_4.bin", "a_0.bin"], "validation": "a_5.bin"}) == [4, 5, 0]


def test_no_token_is_read_from_a_file_that_has_changed(tmp_path):
    corpus = load(write(tmp_path, {"train.bin": as_bare(GOOD), "val.bin": as_bare([7, 8])}))
    write(tmp_path, {"train.bin": as_bare(GOOD), "val.bin": as_bare([8, 7])})
    assert corpus.splits["train"].tokens[:].tolist() == GOOD
    with pytest.raises(rp.RelposError, match=r"val\.bin has changed since this job began"):
        corpus.splits["validation"].tokens[:1]


@pytest.fixture
def tokenize(tmp_path):
    config = DataConfig(source=str(write_documents(tmp_path / "text.jsonl")))
    return lambda: write_shards(config, storage.resolve(tmp_path / "shards"), 999)


@pytest.mark.parametrize("lost", ["train_000000.bin", "train_000004.bin", "test_000000.bin"])
def test_shards_of_ours_are_refused_if_any_is_lost(tmp_path, tokenize, lost):
    tokenize()
    (tmp_path / "shards" / lost).unlink()
    with pytest.raises(rp.RelposError, match=f"{lost}, which relpos tokenize wrote, is missing"):
        load(tmp_path / "shards")


def test_a_manifest_that_lacks_a_key_is_refused_by_name(tmp_path, tokenize):
    tokenize()
    whole = json.loads((path := tmp_path / "shards/shards.json").read_text())
    for lost in whole:
        path.write_text(json.dumps({key: value for key, value in whole.items() if key != lost}))
        with pytest.raises(rp.RelposError, match=rf"shards\.json .*{lost}"):
            load(tmp_path / "shards")


def test_tokenize_keeps_a_second_job_out_and_clears_up_after_a_killed_one(tmp_path, tokenize):
    folder = write(tmp_path / "shards", {f".shards.json.{'0' * 32}": "{"})
    with locks.lock(folder / ".lock"), pytest.raises(rp.RelposError, match="Another job is already writing"):
        tokenize()
    assert len(list(folder.glob(".shards.json.*"))) == 1
    tokenize()
    assert not list(folder.glob(".shards.json.*"))
    assert load(folder).splits["test"].tokens[:].tobytes() == b"".join(documents(load(tmp_path / "text.jsonl"))["test"])


def test_files_in_a_bucket_are_found_as_those_on_a_disk_are(tmp_path):
    content = {"train/0.bin": as_bare(GOOD), "val/0.bin": as_bare([7, 8])}
    bucket, splits = f"memory://{tmp_path.name}", {"train": "train", "validation": "val/*.bin"}
    files.file_system(bucket).pipe({f"{bucket}/{name}": each for name, each in (content | {"text/a": b"a"}).items()})
    expected = load(write(tmp_path, content)).fingerprint
    assert load(f"{bucket}/*/*.bin").fingerprint == load(bucket, splits=splits).fingerprint == expected
    with pytest.raises(rp.RelposError, match="text must be on this machine"):
        load(f"{bucket}/text")


def test_an_entry_of_the_splits_that_matches_no_file_is_refused(tmp_path):
    write(tmp_path, {"a.bin": as_bare(GOOD), "b.bin": as_bare([7, 8])})
    with pytest.raises(rp.RelposError, match=r"data\.splits\.test: there is no file or folder"):
        load(tmp_path, splits={"train": "a.bin", "validation": "b.bin", "test": "held_out"})
