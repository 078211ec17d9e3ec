"""Prepares a corpus once, as files in the cache that can be memory-mapped."""

import contextlib
import dataclasses
import logging
import shutil
from pathlib import Path

from relpos_jax import locks, storage
from relpos_jax.data import cached, prepared
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.text_source import TextSource
from relpos_jax.errors import DamagedError, RelposError, printable

log = logging.getLogger(__name__)


def prepare(text: TextSource) -> Corpus:
    """Returns the corpus, which is prepared now unless it is in the cache, whole, and its files are unchanged."""
    key = _key(text)
    with contextlib.suppress(DamagedError, OSError):  # The manifest is written last, so reading needs no lock.
        return _open(text, storage.cache_folder("corpora") / key)
    folder = storage.writable_cache_folder("corpora") / key
    with locks.lock(f"{folder}.lock"):
        if (folder / "manifest.json").exists():
            try:
                return _open(text, folder)
            except DamagedError as damage:
                log.warning("The prepared copy of %s is damaged, and is made again: %s", text.name, damage)
        shutil.rmtree(folder, ignore_errors=True)
        _check_room(text, folder.parent)
        log.info("Preparing %s in %s", text.name, folder)
        folder.mkdir()
        try:
            prepared.write(text, folder)
        except BaseException:
            shutil.rmtree(folder)
            raise
        return _open(text, folder)


def _key(text: TextSource) -> str:
    """Each version of the rules keeps the key that it had, so that a corpus that it prepared is found."""
    config, tokenizer, version = text.config, text.tokenizer, text.rules.version
    stamps = [
        (str(file.path.absolute()), file.name, file.split, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        for file, stat in text.stats.items()
    ]
    recipe: list[object] = [stamps, config.encoding, config.text_field, tokenizer.definition]
    if version > 1:
        recipe += [prepared.FORMAT_VERSION, config.allow_changed_text, text.found.split_by]
    if version > 2:
        recipe += [version, tokenizer.bos, sorted(tokenizer.marks.edges), cached.digest_of_the_code()]
    return storage.digest(recipe)[:20]


def _open(text: TextSource, folder: Path) -> Corpus:
    corpus = prepared.open_corpus(text.name, folder, text.splits, text.tokenizer)
    if text.config.prime is not None:  # It is in no file, but changes every score.
        corpus = dataclasses.replace(corpus, fingerprint=storage.digest([corpus.fingerprint, text.config.prime]))
    files = {file.name: [stat.st_size, stat.st_mtime_ns] for file, stat in text.stats.items()}
    return dataclasses.replace(corpus, how=printable(". ".join([corpus.how, *text.found.notes])), files=files)


def _check_room(text: TextSource, folder: Path) -> None:
    needed = sum(stat.st_size for stat in text.stats.values()) * (2 if text.tokenizer.definition is None else 4)
    if needed > (free := shutil.disk_usage(folder).free):
        raise RelposError(
            f"Preparing {text.name} needs {needed / 1e9:.1f} GB in {folder}, which has "
            f"{free / 1e9:.1f} GB free. Set RELPOS_CACHE to a folder on a larger disk."
        )
