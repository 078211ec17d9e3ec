"""How versions 1 and 2 of the rules turned a source into tokens. A run that began so is given the same again."""

import contextlib
import copy
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from relpos_jax.data import decoding, documents
from relpos_jax.data.config import SPLITS, DataConfig, SplitFiles
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.documents import Document
from relpos_jax.data.naming import NOTES, WORDS, read_names, without_notes
from relpos_jax.data.sources import NAMED, File, Source, find_source, list_source
from relpos_jax.data.spool import BY_BYTES, is_lopsided
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import RelposError

_WORDS = dict(zip(SPLITS, SPLITS, strict=True)) | dict.fromkeys(("valid", "val", "dev"), "validation")


def find(config: DataConfig, rules: int) -> Source:
    return _find_by_first(config) if rules == 1 else _find_by_second(config)


def _find_by_second(config: DataConfig) -> Source:
    """Only whole words named splits. Where they did not give three, all files were read, a README too."""
    if config.source in NAMED or isinstance(config.splits, SplitFiles):
        return find_source(config)
    listed = list_source("data.source", config.source)
    with contextlib.suppress(RelposError):
        if config.splits is None and (splits := read_names(config.source, without_notes(listed), WORDS.get)):
            named = [File(file.path, file.names[0], splits[file.names[0]]) for file in without_notes(listed)]
            return Source(named, "by the files' names")
    return Source([File(file.path, file.names[0]) for file in listed])


def _find_by_first(config: DataConfig) -> Source:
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
    """Under version 1 only gzip was unpacked, and every file but JSON Lines was one document."""
    inner_name = file.name.removesuffix(".gz")
    if config.encoding == "raw" and not inner_name.lower().endswith((".gz", *documents.JSON_SUFFIXES)):
        chunks = decoding.read_bytes(file.path, unpack=file.path.suffix == ".gz")
        yield Document(file.name, os.fsencode(inner_name), file.split, chunks)
    else:
        for document in documents.read_documents(file, config):
            yield document._replace(identity=os.fsencode(inner_name)) if document.is_file else document


def tokenizer(current: Tokenizer) -> Tokenizer:
    """Under version 1 each piece of a long document was encoded as if it began one."""
    old = copy.copy(current)
    old.joins_pieces = False
    return old


def fault(config: DataConfig, corpus: Corpus) -> str | None:
    """What made the rules by which `corpus` was prepared give wrong results on this source, if anything did."""
    old, splits = find(config, corpus.rules), corpus.splits
    if corpus.rules == 1 and len({file.path.resolve() for file in old.files}) < len(old.files):
        return "files behind links were read more than once, so test documents may have been trained on"
    if corpus.rules == 1 and any(file.path.suffix.lower() in (".xz", ".bz2", ".zst", ".parquet") for file in old.files):
        return "compressed files were read as they were, and not unpacked"
    try:
        names_count = find_source(config).split_by is not None
    except RelposError:
        names_count = True
    if names_count and old.split_by is None:
        return "the files' names were ignored, so data that is named as held out was trained on"
    if corpus.how == BY_BYTES:
        sizes = [file.path.stat().st_size for file in old.files]
        return "copies of one file were cut into the splits" if len(set(sizes)) < len(sizes) else None
    if any(splits[name].copies_in(splits["train"]).any() for name in SPLITS[1:]):
        return "copies of held-out documents were trained on"
    count = sum(len(split.ends) for split in splits.values())
    if old.split_by is None and is_lopsided(count, {name: split.count_bytes() for name, split in splits.items()}):
        return "one split was left with next to none of the text"
    return None
