"""Prepares a corpus once, in bounded memory, as files that can be memory-mapped."""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import shutil
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from relpos_jax import locks, storage
from relpos_jax.data import prepared
from relpos_jax.data.config import SPLITS, DataConfig
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.documents import Document
from relpos_jax.data.rules import TODAYS_RULES, Rules
from relpos_jax.data.sources import Source
from relpos_jax.data.splitter import Assigned, Splitter, split_documents
from relpos_jax.data.tokenizers import Encoded, Tokenizer
from relpos_jax.errors import DamagedError, RelposError, printable

log = logging.getLogger(__name__)

_NAMES_KEPT = 30


def prepare(
    config: DataConfig,
    tokenizer: Tokenizer,
    rules: Rules = TODAYS_RULES,
    whole: bool = False,
    only: Collection[str] | None = None,
) -> Corpus:
    """The corpus, which is prepared now unless it is in the cache, whole, and its files are unchanged.

    Args:
        tokenizer: It has the run's ends already.
        whole: Make the one split "all" of it.
        only: The names of the files to read, where a source has others too.
    """
    job = _Preparation(config, tokenizer, rules, whole, only)
    with contextlib.suppress(DamagedError, OSError):  # The manifest is written last, so reading needs no lock.
        return job.open()
    job.folder = storage.writable_cache_folder("corpora") / job.folder.name
    with locks.lock(f"{job.folder}.lock"):
        if (job.folder / "manifest.json").exists():
            try:
                return job.open()
            except DamagedError as damage:
                log.warning("The prepared copy of %s is damaged, and is made again: %s", job.name, damage)
        shutil.rmtree(job.folder, ignore_errors=True)
        job.check_room()
        log.info("Preparing %s in %s", job.name, job.folder)
        job.folder.mkdir()
        try:
            job.write()
        except BaseException:
            shutil.rmtree(job.folder)
            raise
        return job.open()


class _Preparation:
    def __init__(
        self, config: DataConfig, tokenizer: Tokenizer, rules: Rules, whole: bool, only: Collection[str] | None
    ) -> None:
        self._config, self._tokenizer, self._rules = config, tokenizer, rules
        self._splits = ("all",) if whole else SPLITS
        self._source = rules.find(config, whole, only)
        self._stats = [file.path.stat() for file in self._source.files]
        self.name = printable(config.source)
        self.folder = storage.cache_folder("corpora") / self._key()

    def _key(self) -> str:
        stamps = [
            (str(file.path.absolute()), file.name, file.split, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
            for file, stat in zip(self._source.files, self._stats, strict=True)
        ]
        recipe: list[object] = [stamps, self._config.encoding, self._config.text_field, self._tokenizer.definition]
        if self._rules.version > 1:  # So that a corpus that an earlier release prepared is found.
            recipe += [prepared.FORMAT_VERSION, self._config.allow_changed_text, self._source.split_by]
        if self._rules.version > 2:
            recipe += [
                self._rules.version,
                self._tokenizer.bos,
                sorted(self._tokenizer.marks.edges),
                _digest_of_this_folder(),
            ]
        return hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:20]

    def open(self) -> Corpus:
        corpus = prepared.open_corpus(self.name, self.folder, self._splits, self._tokenizer)
        if self._config.prime is not None:  # It is in no file, but changes every score.
            corpus = dataclasses.replace(corpus, fingerprint=storage.digest([corpus.fingerprint, self._config.prime]))
        files = zip(self._source.files, self._stats, strict=True)
        return dataclasses.replace(
            corpus,
            how=printable(". ".join([corpus.how, *self._source.notes])),
            warnings=tuple(printable(f"{self.name}: {each}") for each in corpus.warnings),
            files={file.name: [stat.st_size, stat.st_mtime_ns] for file, stat in files},
            shuffles=self._config.shuffle and len(corpus.splits[self._splits[0]].ends) > 1,
            eos=self._tokenizer.ends.end,
        )

    def check_room(self) -> None:
        size = sum(stat.st_size for stat in self._stats)
        needed = size * (2 if self._tokenizer.definition is None else 4)
        free = shutil.disk_usage(self.folder.parent).free
        if needed > free:
            raise RelposError(
                f"Preparing {self.name} needs {needed / 1e9:.1f} GB in {self.folder.parent}, which has "
                f"{free / 1e9:.1f} GB free. Set RELPOS_CACHE to a folder on a larger disk."
            )

    def write(self) -> None:
        documents = read_source(self._source, self._config, self._rules)
        splitting = split_documents(documents, self.name, self.folder, self._tokenizer, self._rules.leaves_out_copies)
        with splitting as (splitter, assignment):
            names, changed_bytes = self._write_tokens(assignment.documents, splitter.copies)

        files = prepared.file_names(self._splits)
        manifest = prepared.Manifest(
            format_version=prepared.FORMAT_VERSION,
            fingerprint=prepared.fingerprint(self.folder, files, self._tokenizer),
            dtype=prepared.token_dtype(self._tokenizer).str,
            sizes={name: (self.folder / name).stat().st_size for name in files},
            how=str(self._source.split_by or assignment.how),
            warnings=warnings_of(splitter, changed_bytes),
            names=names,
        )
        prepared.write_manifest(self.folder, manifest)

    def _write_tokens(self, documents: Iterable[Assigned], copies: int) -> tuple[dict[str, list[str]], int]:
        """Returns the names of each split's first documents, and how many bytes the tokenizer changed."""
        dtype = prepared.token_dtype(self._tokenizer)
        counts = dict.fromkeys(self._splits, 0)
        names: dict[str, list[str]] = {split: [] for split in self._splits}
        changes = Changes(self._config, self._tokenizer)
        with contextlib.ExitStack() as stack:
            files = prepared.file_names(self._splits)
            out = {name: stack.enter_context((self.folder / name).open("wb")) for name in files}

            def end_document(split: str, name: str, start: int) -> int:
                if counts[split] > start:
                    out[f"{split}.ends"].write(counts[split].to_bytes(8, "little"))
                    if len(names[split]) < _NAMES_KEPT:
                        names[split].append(printable(name))
                return counts[split]

            for split, name, chunks, is_file in documents:
                start, parts = counts[split], changes.checked(self._tokenizer.encode(chunks), name)
                for opens, (ids, widths, _) in self._rules.cut(parts, self._tokenizer, is_file):
                    start = end_document(split, name, start) if opens else start
                    counts[split] += len(ids)
                    out[f"{split}.tokens"].write(ids.astype(dtype).tobytes())
                    if widths is not None:
                        out[f"{split}.widths"].write(widths.astype("<i4").tobytes())
                end_document(split, name, start)
        if empty := [split for split in self._splits if counts[split] == 0]:
            aside = f", once {copies:,} copies of other documents are left out" if copies else ""
            raise RelposError(f"data.source: {self.name} is too short: its {empty[0]} split is empty{aside}.")
        return names, changes.bytes


def read_source(source: Source, config: DataConfig, rules: Rules) -> Iterator[Document]:
    """Yields the documents of every file, and then refuses a source that was written to meanwhile."""

    def stamps() -> list[tuple[int, int, int]]:
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in (file.path.stat() for file in source.files)]

    before = stamps()
    for file in source.files:
        yield from rules.read(file, config)
    for file, was, now in zip(source.files, before, stamps(), strict=True):
        if was != now:
            raise RelposError(f"{file.path} changed while it was being read. Run this again once it is finished.")


class Changes:
    """Counts the bytes that a tokenizer changes or drops, and refuses any unless the config allows them."""

    def __init__(self, config: DataConfig, tokenizer: Tokenizer) -> None:
        self._config, self._tokenizer, self.bytes = config, tokenizer, 0

    def checked(self, parts: Iterable[Encoded], document: str) -> Iterator[Encoded]:
        for part in parts:
            if part.change and not self._config.allow_changed_text:
                raise RelposError(
                    f"The tokenizer {self._tokenizer.name} loses part of the text of {document} in "
                    f"{printable(self._config.source)}: {part.change.describe()} does not come back from its tokens, "
                    "so bits per byte would be too low. "
                    "Set data.allow_changed_text = true to go on, with a record of the share of bytes that change."
                )
            self.bytes += part.change.bytes if part.change else 0
            yield part


def warnings_of(splitter: Splitter, changed_bytes: int) -> list[str]:
    warnings = []
    if splitter.copies:
        warnings.append(f"{splitter.copies:,} documents are copies of others, and are left out of training.")
    if changed_bytes:
        warnings.append(
            f"The tokenizer changes or drops {changed_bytes:,} of its {splitter.size:,} bytes "
            f"({100 * changed_bytes / splitter.size:.2g}%). Bits per byte counts those bytes, but not their cost."
        )
    return warnings


@functools.cache
def _digest_of_this_folder() -> str:
    """After an edit to the code that prepares it, a corpus is prepared again. Its runs stay if its tokens do."""
    return storage.digest_of_files(Path(__file__).parent.glob("*.py"))
