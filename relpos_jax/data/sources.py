"""Finds the files that `data.source` names, and the documents in them."""

import glob
import logging
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from relpos_jax.data import decoding
from relpos_jax.data.config import DataConfig
from relpos_jax.data.downloads import DOWNLOADS, fetch
from relpos_jax.errors import RelposError, unknown

log = logging.getLogger(__name__)

SPLITS = ("train", "validation", "test")
NAMED = ("stdlib", *DOWNLOADS)

_SPLIT_WORDS = dict(zip(SPLITS, SPLITS, strict=True)) | dict.fromkeys(("valid", "val", "dev"), "validation")
_NOTES = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)


class File(NamedTuple):
    """A file, its name within the source, and its split if the source comes ready split."""

    path: Path
    name: str
    split: str | None = None


class Document(NamedTuple):
    """`identity` decides the split: a file's name, or a JSON line's text, so that copies stay together."""

    identity: bytes
    split: str | None
    chunks: Iterable[bytes]


def find_files(source: str) -> list[File]:
    if source == "stdlib":
        return [File(path, path.name) for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))]
    if source in DOWNLOADS:
        return [File(fetch(source), source)]
    if "://" in source:
        raise RelposError(f"data.source must be on this machine. Copy {source} here, or mount it.")
    path = Path(source).expanduser()
    if path.is_file():
        return [File(path, path.name)]
    if not path.exists() and not glob.has_magic(source):
        raise RelposError(f"data.source: there is no file or folder {source}. {unknown('corpus', source, NAMED)}")
    pattern = os.path.join(glob.escape(str(path)), "**") if path.is_dir() else str(path)
    paths = sorted({Path(each).absolute() for each in glob.glob(pattern, recursive=True) if os.path.isfile(each)})
    if not paths:
        raise RelposError(f"data.source: {source} holds no files.")
    root = os.path.commonpath([each.parent for each in paths])
    return _with_ready_splits(source, [File(each, each.relative_to(root).as_posix()) for each in paths])


def _with_ready_splits(source: str, files: list[File]) -> list[File]:
    """Labels the files if each is named for a split, as wiki.train.tokens or valid/part-1.jsonl is."""

    def label(file: File) -> File:
        found = {_SPLIT_WORDS[word] for word in re.split("[^a-z]+", file.name.lower()) if word in _SPLIT_WORDS}
        return file._replace(split=found.pop() if len(found) == 1 else None)

    labelled = [label(file) for file in files if not _NOTES.fullmatch(file.path.name)]
    missing = [split for split in SPLITS if all(file.split != split for file in labelled)]
    strays = [file.name for file in labelled if file.split is None]
    if not missing and not strays:
        return labelled
    if len(missing) == 1 and not strays:
        raise RelposError(f"data.source: the files of {source} are named for splits, but none for {missing[0]}.")
    if not missing and len(strays) <= len(labelled) / 2:
        raise RelposError(
            f"data.source: {source} has train, validation and test files, but {strays[0]} is none of these. "
            "Move it away, or give a glob that leaves it out."
        )
    if not missing:
        log.warning("Some files in %s are named for splits and most are not, so the names are ignored.", source)
    return files


def read_documents(files: list[File], config: DataConfig) -> Iterator[Document]:
    for file in files:
        if file.name.lower().removesuffix(".gz").endswith((".jsonl", ".ndjson", ".json")):
            for text in decoding.read_json_lines(file.path, config.encoding, config.text_field):
                yield Document(text, file.split, [text])
            continue
        chunks = decoding.read_bytes(file.path)
        if config.source not in NAMED and config.encoding != "raw":
            chunks = (text.encode() for text in decoding.read_text(file.path, config.encoding))
        yield Document(os.fsencode(file.name.removesuffix(".gz")), file.split, chunks)
