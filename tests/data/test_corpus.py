import bz2
import collections
import errno
import functools
import gzip
import hashlib
import http.server
import json
import lzma
import os
import shutil
import sys
import threading
import zipfile

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from backports import zstd
from hypothesis import given
from hypothesis import strategies as st

import relpos_jax as rp
from relpos_jax import RelposError
from relpos_jax.data import decoding, downloads, prepared
from relpos_jax.data.config import SPLITS
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.split import Split
from relpos_jax.data.tokenizers import Tokenizer
from tests.data.files import documents, load, write, write_documents
from tests.helpers import unpack

TEXT = "".join(f"Line {i}: café — 東京\n" for i in range(200))


def parquet(**columns):
    out = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({name: list(column) for name, column in columns.items()}), out)
    return out.getvalue().to_pybytes()


def test_one_file_splits_90_5_5(tmp_path):
    text = bytes(range(32, 82)) * 20
    found = documents(load(write(tmp_path, {"a.txt": text}) / "a.txt"))
    assert found == {"train": [text[:900]], "validation": [text[900:950]], "test": [text[950:]]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_text_is_the_same_however_it_was_saved(tmp_path, monkeypatch, encoding, newline):
    monkeypatch.setattr(decoding, "CHUNK", 7)  # So that characters and line ends straddle chunks.
    saved = TEXT.replace("\n", newline).encode(encoding)
    write(tmp_path, {"clean.txt": TEXT, "saved.txt": saved, "saved.txt.gz": gzip.compress(saved)})
    assert len({load(path).fingerprint for path in tmp_path.iterdir()}) == 1


def test_an_ambiguous_encoding_names_the_file_the_byte_and_the_setting(tmp_path):
    text = "a line\n" * 30 + "très\n"
    path = write(tmp_path, {"old.txt": text.encode("latin-1"), "new.txt": text}) / "old.txt"
    with pytest.raises(RelposError, match=r"old.txt is not valid utf-8: byte 212 is 0xe8. Set data.encoding"):
        load(path)
    assert load(path, encoding="latin-1").fingerprint == load(tmp_path / "new.txt").fingerprint
    assert documents(load(path, encoding="raw"))["test"][0].endswith(b"tr\xe8s\n")


def test_documents_stay_whole_and_keep_their_split_when_others_are_added(tmp_path):
    files = {f"part/{i}.txt": f"document {i}" for i in range(300)}
    before = documents(load(write(tmp_path, files) / "part"))
    assert sorted(sum(before.values(), [])) == sorted(text.encode() for text in files.values())  # noqa: RUF017
    assert 5 <= len(before["test"]) <= 30 and before == documents(load(tmp_path / "part" / "*.txt"))
    after = documents(load(write(tmp_path, {f"part/new{i}.txt": "new" for i in range(50)}) / "part"))
    assert all(set(before[split]) <= set(after[split]) for split in before)


def test_json_lines_are_documents(tmp_path):
    texts = [f"one\u2028two {i}\nthree" for i in range(40)]
    lines = "\r\n".join(json.dumps({"body": text}, ensure_ascii=False) for text in texts) + "\r\n\r\n"
    found = documents(load(write(tmp_path, {"a.jsonl.gz": gzip.compress(lines.encode())}), text_field="body"))
    assert sorted(text.decode() for each in found.values() for text in each) == sorted(texts)


@pytest.mark.parametrize("encoding", ["utf-8", "raw"])
@pytest.mark.parametrize(("suffix", "library"), [(".gz", gzip), (".bz2", bz2), (".xz", lzma), (".zst", zstd)])
def test_a_compressed_file_is_its_contents(tmp_path, suffix, library, encoding):
    halves = (TEXT[:999].encode(), TEXT[999:].encode())  # Two frames, as joining two files gives.
    write(tmp_path, {"a.txt": TEXT, f"a.txt{suffix}": b"".join(map(library.compress, halves))})
    assert load(tmp_path / f"a.txt{suffix}", encoding=encoding).fingerprint == load(tmp_path / "a.txt").fingerprint


def test_parquet_and_compressed_json_lines_give_the_documents_of_plain_ones(tmp_path):
    texts = [f"document {i}\r\né" for i in range(600)]
    lines = "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()
    write(
        tmp_path,
        {"a.jsonl": lines, "a.jsonl.zst": zstd.compress(lines), "a.parquet": parquet(id=range(600), text=texts)},
    )
    assert len({load(path).fingerprint for path in tmp_path.iterdir()}) == 1


@pytest.mark.parametrize(
    ("name", "module", "extra"), [("a.zst", "backports.zstd", "zstd"), ("a.parquet", "pyarrow.parquet", "parquet")]
)
def test_a_format_whose_library_is_missing_names_the_extra(tmp_path, monkeypatch, name, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(RelposError, match=f"{name} needs relpos_jax's extra '{extra}'"):
        load(write(tmp_path, {name: "a"}), encoding="raw")


def zero_a_kilobyte(path):
    with path.open("r+b") as file:
        file.write(bytes(1024))


@pytest.mark.parametrize(
    ("file", "damage"),
    [
        ("train.tokens", zero_a_kilobyte),
        ("test.ends", lambda path: path.write_bytes((5).to_bytes(8, "little"))),
        ("validation.tokens", lambda path: path.unlink()),
        ("manifest.json", lambda path: path.write_text("")),
        ("manifest.json", lambda path: path.write_text("{}")),
        ("manifest.json", lambda path: path.write_text(path.read_text().replace("by bytes", "by magic"))),
    ],
)
def test_a_damaged_prepared_corpus_is_prepared_again(tmp_path, monkeypatch, warned, file, damage):
    monkeypatch.setenv("RELPOS_CACHE", str(tmp_path / "cache"))
    source = write(tmp_path, {"a.txt": TEXT}) / "a.txt"
    first = load(source)
    expected = (first.fingerprint, first.how, documents(first))
    damage(next(tmp_path.glob(f"cache/corpora/*/{file}")))
    again = load(source)
    assert (again.fingerprint, again.how, documents(again)) == expected and "is made again" in warned()


def test_a_corpus_is_prepared_once_and_again_when_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("RELPOS_CACHE", str(tmp_path / "cache"))
    first = load(write(tmp_path, {"a.txt": TEXT}) / "a.txt")
    (tokens,) = tmp_path.glob("cache/corpora/*/train.tokens")
    made = tokens.stat().st_mtime_ns
    assert load(tmp_path / "a.txt").fingerprint == first.fingerprint and tokens.stat().st_mtime_ns == made
    assert load(write(tmp_path, {"a.txt": TEXT.upper()}) / "a.txt").fingerprint != first.fingerprint


def test_a_file_that_is_written_to_while_it_is_read_is_refused(tmp_path, monkeypatch):
    def read_and_append(path, read=decoding.read_bytes):
        yield from read(path)
        path.write_text(TEXT * 2)

    monkeypatch.setattr(decoding, "read_bytes", read_and_append)
    with pytest.raises(RelposError, match=r"a\.txt changed while it was being read"):
        load(write(tmp_path, {"a.txt": TEXT}))


def test_a_folder_that_lacks_one_of_its_counted_files_is_refused_and_a_glob_is_not(tmp_path):
    write(tmp_path, {f"data/part-{i}-of-3-{i}a.txt": TEXT + str(i) for i in (0, 2)})
    with pytest.raises(RelposError, match=r"has 2 of the 3 files data/part-\*"):
        load(tmp_path)
    assert len(load(tmp_path / "**").files) == 2
    assert len(load(write(tmp_path, {"data/part-1-of-3.txt": TEXT})).files) == 3


def test_a_corpus_prepared_in_format_1_still_opens(tmp_path):
    fixture = unpack("1", tmp_path)
    stored, fresh = prepared.open_corpus("old", fixture / "prepared", SPLITS, Tokenizer()), load(fixture / "corpus.txt")
    assert (stored.fingerprint, documents(stored)) == (fresh.fingerprint, documents(fresh))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "holds no files"),
        ({"a.txt": ""}, "is empty"),
        ({"a.txt": "abc"}, "too short: its validation split is empty"),
        ({"a.txt": TEXT.encode("utf-16-le")}, 'a.txt has the byte 0x00 at byte 1.*"utf-16-le"'),
        ({"a.gz": gzip.compress(TEXT.encode())[:-20]}, "a.gz is not a whole gzip file"),
        ({"a.jsonl": '{"text": "a"}\n{"text": '}, "a.jsonl, line 2, is not JSON"),
        ({"a.jsonl": '{"body": "a"}'}, r"line 1, has no text under 'text': its keys are \['body'\]"),
        ({"a.jsonl": '{"text": null}'}, "has no text under 'text': that holds None"),
        ({"a.jsonl": '{"text": "' + "a" * 9999}, "line 1, is over the limit"),
        ({"a.json": '[{"text": "a"}, {"text": "b"}]'}, "a.json, line 1, starts a JSON array"),
        ({"a.json": '[\n  {"text": "a"}\n]'}, "a.json, line 1, starts a JSON array"),
        ({"a.json": '{\n  "text": "a"\n}'}, "one whole object on each line"),
        ({"a.xz": lzma.compress(TEXT.encode())[:-20]}, "a.xz is not a whole xz file"),
        ({"a.zst": zstd.compress(TEXT.encode())[:-9]}, "a.zst is not a whole zstd file"),
        ({"a.parquet": parquet(text=["a"])[:-9]}, "a.parquet is not a whole Parquet file"),
        ({"a.parquet": parquet(body=["a"])}, r"row 1, has no text under 'text': its keys are \['body'\]"),
        ({"a.parquet": parquet(text=["a", None])}, "row 2, has no text under 'text': that holds None"),
        ({"a.tar.gz": gzip.compress(b"a")}, "a.tar.gz is a .tar file. Unpack it"),
        ({"a.txt": zstd.compress(TEXT.encode())}, "If it is compressed, end its name in"),
    ],
)
def test_a_bad_corpus_is_refused_by_name(tmp_path, monkeypatch, files, message):
    monkeypatch.setattr("relpos_jax.data.documents.MAX_JSON_LINE", 9000)
    with pytest.raises(RelposError, match=message):
        load(write(tmp_path, files))


def test_a_corpus_too_large_for_the_disk_is_refused_before_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: collections.namedtuple("Usage", "free")(100))
    with pytest.raises(RelposError, match="Set RELPOS_CACHE"):
        load(write(tmp_path, {"a.txt": b"\xff" * 99}))


@given(sizes=st.lists(st.integers(1, 9), min_size=1, max_size=5), seed=st.integers(0, 9), step=st.integers(0, 2**31))
def test_rows_read_on_and_start_each_document_even_where_they_wrap(sizes, seed, step):
    ends = np.cumsum(sizes)
    corpus = Corpus("", "", Tokenizer(), {"train": Split(np.arange(ends[-1]), ends, start_token=99)})
    two_steps = [corpus.training_batch(seed, step + i, np.arange(3), 3, 8) for i in range(2)]
    inputs, targets, ids, _ = (np.hstack(parts) for parts in zip(*two_steps, strict=True))
    opens = np.isin(targets, [0, *ends])
    assert (targets[:, 1:] == (targets[:, :-1] + 1) % ends[-1]).all()
    assert (inputs == np.where(opens, 99, targets - 1)).all() and ((np.diff(ids) != 0) == opens[:, 1:]).all()
    assert (corpus.training_batch(seed, step, np.array([2]), 3, 8).targets == targets[2, :8]).all()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves tmp_path on loopback, and returns a function that points the name enwik8 at one of its files."""
    monkeypatch.setenv("RELPOS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()

        def point(file, content):
            url, checksum = f"http://127.0.0.1:{httpd.server_port}/{file}", hashlib.md5(content).hexdigest()
            monkeypatch.setitem(downloads.DOWNLOADS, "enwik8", downloads.Download(url, "md5", checksum))

        yield point
        httpd.shutdown()


def test_a_named_corpus_is_downloaded_once_and_used_byte_for_byte(tmp_path, server):
    content = b"\xef\xbb\xbf\r\n\xff\0abc" * 10
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("enwik8", content)
    server("a.zip", content)
    assert documents(load("enwik8")) == {
        "train": [content[:90]],
        "validation": [content[90:95]],
        "test": [content[95:]],
    }
    (tmp_path / "a.zip").unlink()
    assert len(load("enwik8").splits["test"]) == 5


@pytest.mark.parametrize(
    ("file", "message"), [("a", "MD5 hash .* does not match"), ("missing", "404.*put the unzipped file")]
)
def test_a_failed_download_is_explained_and_not_kept(tmp_path, server, file, message):
    write(tmp_path, {"a": "cut sho"})
    server(file, b"cut short")
    with pytest.raises(RelposError, match=message):
        load("enwik8")
    assert not (tmp_path / "cache" / "downloads" / "enwik8").exists()


@given(seed=st.integers(0, 99), batch_size=st.sampled_from([1, 2, 4]), length=st.integers(1, 30))
def test_each_epoch_has_every_document_once_in_a_new_order(seed, batch_size, length):
    train = Split(np.arange(60).repeat(2), np.arange(2, 121, 2), start_token=99)
    corpus, share = Corpus("", "", Tokenizer(), {"train": train}, shuffles=True), 120 // batch_size
    steps = range(2 * share // length + 1)
    batches = [corpus.training_batch(seed, step, np.arange(batch_size), batch_size, length) for step in steps]
    read = np.concatenate([batch.targets for batch in batches], axis=1)
    first, second = read[:, :share].ravel(), read[:, share : 2 * share].ravel()
    assert sorted(first) == sorted(second) == train.tokens.tolist() and (first != second).mean() > 0.8
    assert abs(np.corrcoef(first, np.arange(120))[0, 1]) < 0.5


def test_random_windows_are_runs_of_the_text_that_start_anywhere_alike():
    corpus = Corpus("", "", Tokenizer(), {"train": Split(np.arange(20), np.array([8, 20]), 99)}, random_windows=True)
    batches = [corpus.training_batch(0, step, np.arange(50), 50, 5) for step in range(80)]
    inputs, targets, ids, _ = map(np.concatenate, zip(*batches, strict=True))
    opens_a_document = np.isin(targets, [0, 8])
    assert (np.diff(targets) % 20 == 1).all() and (inputs == np.where(opens_a_document, 99, targets - 1)).all()
    assert ((np.diff(ids) != 0) == opens_a_document[:, 1:]).all()
    assert abs(np.bincount(targets[:, 0]) - 200).max() < 50
    assert abs(np.corrcoef(targets[:-50, 0], targets[50:, 0])[0, 1]) < 0.05  # A row's step says nothing of its next.
    on_another_host, other_seed = (corpus.training_batch(seed, 0, np.arange(25, 50), 50, 5) for seed in (0, 1))
    assert (on_another_host.targets == targets[25:50]).all() and (other_seed.targets != targets[25:50]).any()


def test_random_windows_make_another_run_on_the_same_splits(tmp_path):
    source = write_documents(tmp_path / "text.jsonl")
    plain, drawn = load(source), load(source, random_windows=True)
    assert plain.fingerprint == drawn.fingerprint and plain.training_fingerprint != drawn.training_fingerprint


@pytest.mark.parametrize("other", [{"model.memory_length": 8}, {"data.mixture": {"a": 1, "b": 1}}])
def test_random_windows_are_refused_where_they_would_not_hold(tmp_path, other):
    with pytest.raises(rp.RelposError, match="random_windows"):
        rp.train(tmp_path, {"data.random_windows": True} | other)


def test_documents_are_shuffled_by_default(tmp_path):
    source = write_documents(tmp_path / "text.jsonl")
    assert (
        load(source).shuffles and load(source).training_fingerprint != load(source, shuffle=False).training_fingerprint
    )


def test_a_read_only_cache_serves_what_it_has_and_does_not_stop_the_rest(tmp_path, monkeypatch):
    def refuse_in_the_cache(function):
        def call(*arguments, **named):
            if any(str(each).startswith(str(cache)) for each in (*arguments, *named.values())):
                raise OSError(errno.EROFS, "Read-only file system")
            return function(*arguments, **named)

        return call

    monkeypatch.setenv("RELPOS_CACHE", str(cache := tmp_path / "cache"))
    old, new = (write_documents(tmp_path / f"{seed}.jsonl", seed=seed) for seed in (0, 1))
    fingerprint, before = load(old).fingerprint, sorted(cache.rglob("*"))
    for name in ("open", "mkdir"):  # Permissions would not stop root.
        monkeypatch.setattr(os, name, refuse_in_the_cache(getattr(os, name)))
    assert load(old).fingerprint == fingerprint != load(new).fingerprint and sorted(cache.rglob("*")) == before
