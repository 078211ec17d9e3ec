"""How the first release turned a source into tokens. A run that began so must be given the same again."""

import copy
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from relpos_jax.data import decoding, documents
from relpos_jax.data.config import SPLITS, DataConfig
from relpos_jax.data.documents import Document
from relpos_jax.data.naming import NOTES
from relpos_jax.data.sources import NAMED, File, Source, find_source
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import RelposError

_WORDS = dict(zip(SPLITS, SPLITS, strict=True)) | dict.fromkeys(("valid", "val", "dev"), "validation")


def find(config: DataConfig) -> Source:
    """Links were followed, names counted from the files' common folder, and fewer names stood for splits."""
    path = Path(config.source).expanduser()
    if config.source in NAMED or path.is_file():
        return find_source(DataConfig(source=config.source, splits="hash"))
    pattern = os.path.join(glob.escape(str(path)), "**") if path.is_dir() else str(path)
    paths = sorted({Path(each).absolute() for each in glob.glob(pattern, recursive=True) if os.path.isfile(each)})
    if not paths:
        raise RelposError(f"data.source: {config.source} holds no files.")
    root = os.path.commonpath([each.parent for each in paths])
    files = [File(each, each.relative_to(root).as_posix()) for each in paths]

    labelled = [file._replace(split=_split(file.name)) for file in files if not NOTES.fullmatch(file.path.name)]
    if {file.split for file in labelled} == set(SPLITS):
        return Source(labelled, "by the files' names")
    return Source(files)


def _split(name: str) -> str | None:
    found = {_WORDS[word] for word in re.split("[^a-z]+", name.lower()) if word in _WORDS}
    return found.pop() if len(found) == 1 else None


def read_documents(file: File, config: DataConfig) -> Iterator[Document]:
    """Only gzip was unpacked, and every file but JSON Lines was one document."""
    inner_name = file.name.removesuffix(".gz")
    if config.encoding == "raw" and not inner_name.lower().endswith((".gz", *documents.JSON_SUFFIXES)):
        chunks = decoding.read_bytes(file.path, unpack=file.path.suffix == ".gz")
        yield Document(file.name, os.fsencode(inner_name), file.split, chunks)
    else:
        for document in documents.read_documents(file, config):
            is_file = document.name == file.name
            yield document._replace(identity=os.fsencode(inner_name)) if is_file else document


def tokenizer(current: Tokenizer) -> Tokenizer:
    """Each piece of a long document was encoded as if it began one."""
    old = copy.copy(current)
    old.joins_pieces = False
    return old


def fault(config: DataConfig) -> str | None:
    """What made these rules give wrong results on this source, if anything did."""
    old = find(config)
    if len({file.path.resolve() for file in old.files}) < len(old.files):
        return "files behind links were read more than once, so test documents may have been trained on"
    packed = (".xz", ".bz2", ".zst", ".parquet")
    if any(file.path.suffix.lower() in packed for file in old.files):
        return "compressed files were read as they were, and not unpacked"
    try:
        names_count = find_source(config).split_by is not None
    except RelposError:
        names_count = True
    if names_count and old.split_by is None:
        return "the files' names were ignored, so data that is named as held out was trained on"
    return None
