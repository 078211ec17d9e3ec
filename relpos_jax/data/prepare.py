"""Prepares a corpus once, in bounded memory, as files that can be memory-mapped."""

import contextlib
import dataclasses
import hashlib
import itertools
import json
import logging
import shutil
import tempfile
from collections.abc import Iterable
from typing import Literal

from relpos_jax import storage
from relpos_jax.data import first_rules, prepared
from relpos_jax.data.config import SPLITS, DataConfig
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.documents import read_documents
from relpos_jax.data.sources import find_source
from relpos_jax.data.spool import Dealt, Spool
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.errors import DamagedError, RelposError, printable

log = logging.getLogger(__name__)

# Three splits, the whole source as the one split "all", or three splits by the first release's rules.
Rules = Literal["split", "whole", "first"]

_NAMES_KEPT = 30


def prepare(config: DataConfig, tokenizer: Tokenizer, rules: Rules = "split") -> Corpus:
    """The corpus, which is prepared now unless it is in the cache, whole, and its files are unchanged."""
    job = _Preparation(config, tokenizer, rules)
    with storage.lock(f"{job.folder}.lock"):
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
    def __init__(self, config: DataConfig, tokenizer: Tokenizer, rules: Rules) -> None:
        self._config, self._tokenizer, self._rules = config, tokenizer.primed_with(config.prime), rules
        self._splits = ("all",) if rules == "whole" else SPLITS
        if rules == "first":
            self._source, self._read = first_rules.find(config), first_rules.read_documents
            self._tokenizer = first_rules.tokenizer(self._tokenizer)
        else:
            self._source, self._read = find_source(config, whole=rules == "whole"), read_documents
        self.name = printable(config.source)
        self.folder = storage.cache_folder("corpora") / self._key()

    def _key(self) -> str:
        stamps = []
        for file in self._source.files:
            stat = file.path.stat()
            where = (str(file.path.absolute()), file.name, file.split)
            stamps.append((*where, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
        recipe: list[object] = [stamps, self._config.encoding, self._config.text_field, self._tokenizer.definition]
        if self._rules != "first":
            recipe += [prepared.FORMAT_VERSION, self._config.allow_changed_text, self._source.split_by]
        return hashlib.sha256(json.dumps(recipe).encode()).hexdigest()[:20]

    def open(self) -> Corpus:
        corpus = prepared.open_corpus(self.name, self.folder, self._splits, self._tokenizer)
        warnings = [*self._source.warnings, *(f"{self.name}: {each}" for each in corpus.warnings)]
        if self._config.prime is not None:  # It is in no file, but changes every score.
            corpus = dataclasses.replace(corpus, fingerprint=storage.digest([corpus.fingerprint, self._config.prime]))
        return dataclasses.replace(
            corpus,
            warnings=tuple(map(printable, warnings)),
            files={file.path.resolve(): file.split for file in self._source.files},
            by_first_rules=self._rules == "first",
        )

    def check_room(self) -> None:
        size = sum(file.path.stat().st_size for file in self._source.files)
        needed = size * (2 if self._tokenizer.definition is None else 4)
        free = shutil.disk_usage(self.folder.parent).free
        if needed > free:
            raise RelposError(
                f"Preparing {self.name} needs {needed / 1e9:.1f} GB in {self.folder.parent}, which has "
                f"{free / 1e9:.1f} GB free. Set RELPOS_CACHE to a folder on a larger disk."
            )

    def write(self) -> None:
        with tempfile.TemporaryFile(dir=self.folder) as text, tempfile.TemporaryFile(dir=self.folder) as index:
            documents = (each for file in self._source.files for each in self._read(file, self._config))
            spool = Spool(text, index, documents)
            if spool.size == 0:
                raise RelposError(f"data.source: {self.name} is empty.")
            deal = spool.deal(whole_characters=self._tokenizer.definition is not None)
            names, changed_bytes = self._write_tokens(deal.documents)

        warnings = [deal.warning] if deal.warning else []
        warnings += self._copies_across_splits()
        if changed_bytes:
            warnings.append(
                f"The tokenizer changes or drops {changed_bytes:,} of its {spool.size:,} bytes "
                f"({100 * changed_bytes / spool.size:.2g}%). Bits per byte counts those bytes, but not their cost."
            )
        files = prepared.file_names(self._splits)
        manifest = prepared.Manifest(
            format_version=prepared.FORMAT_VERSION,
            fingerprint=prepared.fingerprint(self.folder, files, self._tokenizer),
            dtype=prepared.token_dtype(self._tokenizer).str,
            sizes={name: (self.folder / name).stat().st_size for name in files},
            how=str(self._source.split_by or deal.how),
            warnings=warnings,
            names=names,
        )
        prepared.write_manifest(self.folder, manifest)

    def _write_tokens(self, documents: Iterable[Dealt]) -> tuple[dict[str, list[str]], int]:
        """Returns the names of each split's first documents, and how many bytes the tokenizer changed."""
        dtype = prepared.token_dtype(self._tokenizer)
        counts = dict.fromkeys(self._splits, 0)
        names: dict[str, list[str]] = {split: [] for split in self._splits}
        changed_bytes = 0
        with contextlib.ExitStack() as stack:
            files = prepared.file_names(self._splits)
            out = {name: stack.enter_context((self.folder / name).open("wb")) for name in files}
            for split, name, chunks in documents:
                start = counts[split]
                for ids, widths, change in self._tokenizer.encode(chunks):
                    if change and not self._config.allow_changed_text:
                        raise self._changes_text(name, change.describe())
                    changed_bytes += change.bytes if change else 0
                    counts[split] += len(ids)
                    out[f"{split}.tokens"].write(ids.astype(dtype).tobytes())
                    if widths is not None:
                        out[f"{split}.widths"].write(widths.astype("<i4").tobytes())
                if counts[split] > start:
                    out[f"{split}.ends"].write(counts[split].to_bytes(8, "little"))
                    if len(names[split]) < _NAMES_KEPT:
                        names[split].append(printable(name))
        if empty := [split for split in self._splits if counts[split] == 0]:
            raise RelposError(f"data.source: {self.name} is too short: its {empty[0]} split is empty.")
        return names, changed_bytes

    def _changes_text(self, document: str, character: str) -> RelposError:
        return RelposError(
            f"The tokenizer {self._tokenizer.name} loses part of the text of {document} in {self.name}: "
            f"{character} does not come back from its tokens, so bits per byte would be too low. "
            "Set data.allow_changed_text = true to go on, with a record of the share of bytes that change."
        )

    def _copies_across_splits(self) -> list[str]:
        splits = {split: prepared.read_split(self.folder, split, self._tokenizer) for split in self._splits}
        warnings = []
        for first, second in itertools.combinations(splits, 2):
            if copies := splits[second].count_copies_in(splits[first]):
                total = len(splits[second].ends)
                warnings.append(f"{copies:,} of the {total:,} {second} documents have an identical copy in {first}.")
        return warnings
