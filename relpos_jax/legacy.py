"""Reads what earlier releases stored: run names, config.json, checkpoints and data. study/legacy.py reads studies."""

import contextlib
import copy
import dataclasses
import glob
import itertools
import logging
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from relpos_jax.data import decoding, documents, tables
from relpos_jax.data.config import RULES, SPLITS, DataConfig, SplitFiles
from relpos_jax.data.corpus import Corpus
from relpos_jax.data.dataset import Dataset, open_dataset
from relpos_jax.data.documents import Document
from relpos_jax.data.ends import Marks
from relpos_jax.data.listing import File
from relpos_jax.data.mixture import Mixture
from relpos_jax.data.naming import NOTES, WORDS, read_names, without_notes
from relpos_jax.data.rules import TODAYS_RULES, Rules
from relpos_jax.data.shards import files as token_files
from relpos_jax.data.shards.manifest import manifests_beside
from relpos_jax.data.shards.source import corpus_of
from relpos_jax.data.sources import BY_NAMES, NAMED, Listing, find_source, list_source
from relpos_jax.data.splitter import BY_BYTES, is_lopsided
from relpos_jax.data.tasks import Task
from relpos_jax.data.tasks.haystack import InHaystack
from relpos_jax.data.tasks.problems import Problem
from relpos_jax.data.tokenizers import Encoded, Tokenizer
from relpos_jax.data.trained_on import TrainedOn
from relpos_jax.errors import RelposError
from relpos_jax.model.config import ModelConfig
from relpos_jax.schemes import registry
from relpos_jax.schemes.base import Scheme
from relpos_jax.schemes.scaling import Scaling

log = logging.getLogger(__name__)

# The schemes of the first release, which did not say that they were built in.
_FIRST_KINDS = {"alibi", "learned", "none", "rope", "shaw", "sinusoidal", "t5", "xl"}

# The defaults that went with the first two versions of the data rules.
FIRST_DEFAULTS: dict[str, Any] = {"data": {"shuffle": False, "eos": []}}

# The default of `eval.max_tokens` in format 1, which every run saved.
FIRST_MAX_TOKENS = 32768


def defaults_in_names(group: object) -> dict[str, object]:
    """Returns the values that a run's name takes for the defaults of a group of options, where its fields differ."""
    if isinstance(group, Scaling):  # These were part of a name even at their defaults.
        return {"beta_fast": None, "beta_slow": None}
    return {"built_in": group.kind in _FIRST_KINDS} if isinstance(group, Scheme) else {}


def upgraded_config(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns a run's config.json as format 3.

    Earlier formats do not say what the user set. So all counts as set, but for two defaults that follow other settings.
    """
    version, stored = stored.get("format_version"), copy.deepcopy(stored)
    if version == 1:
        _upgrade_format_1(stored)
    if version not in (1, 2) or not isinstance(stored.get("data"), dict):
        return stored
    if stored.get("rules") in (1, 2, 3):  # There was no EOS unless one was set, and a mixture's lengths were too high.
        stored["data"]["eos"] = stored["data"].get("eos") or []
        stored["check_lengths"] = bool(stored["data"].get("mixture"))
    given: dict[str, Any] = {name: dict(stored.get(name, {})) for name in ("model", "data", "train", "eval", "mesh")}
    given |= {name: stored.get(name) for name in ("init_from", "origin")}
    if given["train"].get("schedule_steps") == given["train"].get("steps"):
        given["train"].pop("schedule_steps", None)
    if given["eval"].get("split") == "test":
        del given["eval"]["split"]
    return stored | {"given": given}


def _upgrade_format_1(stored: dict[str, Any]) -> None:
    stored |= {"batches": stored.get("corpus"), "rules": 2, "data": FIRST_DEFAULTS["data"] | stored.get("data", {})}
    if stored.get("eval", {}).get("max_tokens") == FIRST_MAX_TOKENS:
        stored["eval"]["max_tokens"] = None
    if base := stored.get("origin"):
        base["lengths"] = {"keys": base.pop("keys", 0), "positions": base.pop("segment_length", 0)}
    model = stored.get("model", {})
    for table in (each.get("scheme") for each in (model, *(model.get("layers") or ()))):
        if isinstance(table, dict):
            table.setdefault("built_in", table.get("kind") in _FIRST_KINDS)
            if cls := registry.class_of(table):
                table |= {name: getattr(cls, name) for name in cls.training_defaults(1.0) if name not in table}


def defaults_of_a_run(rules: int) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Returns the defaults that a run under these data rules began with, as `config.layering.Defaults` takes them."""
    return (FIRST_DEFAULTS, ("gain", "per_document", "amplitude")) if rules < 3 else ({}, ())


def name_in_checkpoint(name: str, version: int) -> str:
    """Returns the name under which an array is stored. Format 1 knew only AdamW, and had its own names for that."""
    renamed = {"optimizer.0.mu.": "first_moment.", "optimizer.0.nu.": "second_moment.", "optimizer.0.count": "step"}
    for now, then in renamed.items() if version == 1 else ():
        if name.startswith(now):
            return then + name.removeprefix(now)
    return name


def open_as_begun(
    config: DataConfig, tokenizer: Tokenizer | None, version: int, fingerprint: str, files: Collection[str] = ()
) -> Dataset | None:
    """Opens the data as a run did that stored this version of the rules, if that still gives its fingerprint.

    A corpus's `fault` says what was wrong with that.

    Args:
        files: The names of the files that the run read. They are tried first, without any that were added since.
    """
    earliest = [] if config.mixture else [2] if config.task or config.splits else [2, 1]  # Version 2 may stand for 1.
    for only, rules in itertools.product([files, None] if files else [None], [version] if version >= 3 else earliest):
        with contextlib.suppress(RelposError):
            dataset = open_dataset(config, tokenizer, _RULES[rules], only=only)
            if dataset.fingerprint == fingerprint:
                return dataset if version == RULES else _with_faults(config, dataset)
    return None


def for_weights_of(rules: int, other: Dataset) -> Dataset:
    """Returns data to score weights on that trained under these rules, which decide how a task's problems end."""
    return _RULES[max(rules, 3)].task(other) if isinstance(other, Task) else other


def has_same_tokens_today(then: Dataset, config: DataConfig) -> bool:
    """Returns whether the tokenizer that `config` names now gives the tokens that a run's own copy gave."""
    try:
        now = open_dataset(config, rules=_RULES[then.rules])
    except RelposError:
        return False
    if then.rules >= 3 or not (isinstance(then, Corpus) and isinstance(now, Corpus)):
        return then.fingerprint == now.fingerprint
    return all(np.array_equal(then.splits[name].tokens, now.splits[name].tokens) for name in then.splits)


@dataclasses.dataclass(frozen=True)
class _EarlierTask(Task):
    """Training left out an end token that the task's function did not write.

    Before version 3 it also drew any problem, and only `history` then keeps those from being scored.
    """

    rules: int = dataclasses.field(kw_only=True)
    _trains_end = False

    @property
    def _scores_end(self) -> bool:
        """Those of our tasks that lacked the end token have answers of a fixed length, so their old scores hold."""
        return not self.recipe.version

    @property
    def fault(self) -> str | None:
        if self._scores_end and self._lacks_end:
            return "a problem's end token was never trained, so the model did not learn to stop"
        return None

    @property
    def training_fingerprint(self) -> str:
        return self.fingerprint if self.rules < 3 else super().training_fingerprint

    def _is_in(self, split: str, problem: Problem) -> bool:
        return self.rules < 3 or super()._is_in(split, problem)

    def check_segments(self, model: ModelConfig, segment_length: int, segments: int) -> None:
        try:
            super().check_segments(model, segment_length, segments)
        except RelposError as refusal:
            log.warning("The run goes on as it began, but a new one would be refused: %s", refusal)

    def _pack(self, seed: int, step: int, batch_size: int, length: int) -> list[list[Problem]]:
        """Before version 3, each row had draws of its own, up to the first that did not fit."""
        if self.rules >= 3:
            return super()._pack(seed, step, batch_size, length)
        rows: list[list[Problem]] = [[] for _ in range(batch_size)]
        for number, row in enumerate(rows):
            draws, room = self._training_draws(np.random.default_rng([0, seed, step, number]), length), length
            while (problem := next(draws)).length <= room:
                row.append(problem)
                room -= problem.length
        return rows

    def trained_on(self, seed: int, steps: int, batch_size: int, length: int) -> tuple[TrainedOn, ...]:
        if self.rules >= 3 or self.depths:
            return ()
        rows = (row for step in range(steps) for row in self._pack(seed, step, batch_size, length))
        return (TrainedOn.of_problems(problem.digest for row in rows for problem in row),)


@dataclasses.dataclass(frozen=True)
class _EarlierInHaystack(_EarlierTask, InHaystack):
    pass


class _ThirdRules(Rules):
    version = 3

    def task(self, task: Task) -> Task:
        earlier = _EarlierInHaystack if isinstance(task, InHaystack) else _EarlierTask
        return earlier(**{x.name: getattr(task, x.name) for x in dataclasses.fields(task)}, rules=self.version)

    def tokenizer(self, config: DataConfig, tokenizer: Tokenizer) -> Tokenizer:
        """There was no EOS unless one was set."""
        return tokenizer.with_ends(config.prime, config.eos or ())

    def open_shards(self, config: DataConfig, source: Listing, tokenizer: Tokenizer) -> Corpus:
        """Names were sorted as text, a bare file was uint16, and every start or end token cut a document."""
        manifests = manifests_beside([each.location for each in source.files], tokenizer)
        cuts = {*tokenizer.ends.stops, *(each.separator for each in manifests.values())}
        cuts |= set(tokenizer.named(_BOUNDARY) or (tokenizer.special if len(tokenizer.special) == 1 else ()))
        cuts |= {tokenizer.start_token} & tokenizer.special.keys()
        opened = {each: _as_uint16(each.location) for each in source.files}
        return corpus_of(config, source, opened, tokenizer, Marks(frozenset(cuts)))

    def find(self, config: DataConfig, whole: bool = False, only: Collection[str] | None = None) -> Listing:
        """A folder could lack some of its numbered files, and an entry of `data.splits` could match no token file."""

        def matches(pattern: str) -> bool:
            with contextlib.suppress(RelposError):
                return bool(list_source(config, place=os.path.join(config.source, os.path.expanduser(pattern))))
            return False

        if isinstance(splits := config.splits, SplitFiles):
            matching = {split: tuple(filter(matches, splits.patterns(split))) for split in SPLITS}
            config = dataclasses.replace(config, splits=SplitFiles(**matching))
        return find_source(config, whole, only)

    def read(self, file: File, config: DataConfig) -> Iterator[Document]:
        """A CSV or a TSV was plain text."""
        is_a_table = documents.suffix_of(file.name) in tables.DELIMITERS
        return iter([documents.as_one_document(file, config)]) if is_a_table else super().read(file, config)

    def cut(self, parts: Iterable[Encoded], tokenizer: Tokenizer, is_file: bool) -> Iterator[tuple[bool, Encoded]]:
        """A text kept all its special tokens, but for a BOS at its start. Before version 3 it kept that too."""
        for number, (ids, widths, _) in enumerate(parts):
            first = int(self.version == 3 and number == 0 and ids[:1].tolist() == [tokenizer.bos])
            yield False, Encoded(ids[first:], None if widths is None else widths[first:])


_BOUNDARY = re.compile(r"\W*(s|bos|eos|(begin|start|end)\W?of\W?(text|sentence))\W*", re.IGNORECASE)


def _as_uint16(path: str) -> token_files.TokenFile:
    """Opens a token file by its own header, or else as uint16, whatever it holds and whatever lies beside it."""
    system = token_files.file_system(path)
    size = system.size(path)
    header = size and token_files.read_header(path, system.cat_file(path, start=0, end=min(size, 4096)), size)
    dtype, offset, tokens = header or (np.dtype("<u2"), 0, size // 2)
    return token_files.TokenFile(path, dtype, offset, tokens, token_files.stamp_of(path))


class _SecondRules(_ThirdRules):
    version = 2
    leaves_out_copies = False

    def find(self, config: DataConfig, whole: bool = False, only: Collection[str] | None = None) -> Listing:
        """Only whole words named splits. Where they did not give three, all files were read, a README too."""
        if config.source in NAMED or isinstance(config.splits, SplitFiles):
            return find_source(_as_text(config))
        listed = list_source(_as_text(config))
        with contextlib.suppress(RelposError):
            if config.splits is None and (named := read_names(config.source, without_notes(listed), WORDS.get)):
                return Listing(named, BY_NAMES)
        return Listing(listed)


def _as_text(config: DataConfig) -> DataConfig:
    """Returns options under which no file counts as a token file, as none did before version 3."""
    return dataclasses.replace(config, encoding="raw")


class _FirstRules(_SecondRules):
    version = 1

    def find(self, config: DataConfig, whole: bool = False, only: Collection[str] | None = None) -> Listing:
        """Links were followed, names counted from the files' common folder, and fewer names stood for splits."""
        path = Path(config.source).expanduser()
        if config.source in NAMED or path.is_file():
            return find_source(DataConfig(source=config.source, splits="hash", encoding="raw"))
        pattern = os.path.join(glob.escape(str(path)), "**") if path.is_dir() else str(path)
        paths = sorted({Path(each).absolute() for each in glob.glob(pattern, recursive=True) if os.path.isfile(each)})
        if not paths:
            raise RelposError(f"data.source: {config.source} holds no files.")
        root = os.path.commonpath([each.parent for each in paths])
        files = [File(str(each), each.relative_to(root).as_posix()) for each in paths]

        labelled = [
            file._replace(split=_first_split_of(file.name)) for file in files if not NOTES.fullmatch(file.path.name)
        ]
        if {file.split for file in labelled} == set(SPLITS):
            return Listing(labelled, BY_NAMES)
        return Listing(files)

    def read(self, file: File, config: DataConfig) -> Iterator[Document]:
        """Only gzip was unpacked, and every file but JSON Lines was one document."""
        inner_name = file.name.removesuffix(".gz")
        if config.encoding == "raw" and not inner_name.lower().endswith((".gz", *documents.JSON_SUFFIXES)):
            chunks = decoding.read_bytes(file.path, unpack=file.path.suffix == ".gz")
            yield Document(file.name, os.fsencode(inner_name), file.split, chunks)
        else:
            for document in super().read(file, config):
                yield document._replace(identity=os.fsencode(inner_name)) if document.is_file else document

    def tokenizer(self, config: DataConfig, tokenizer: Tokenizer) -> Tokenizer:
        """Each piece of a long document was encoded as if it began one."""
        old = super().tokenizer(config, tokenizer)
        old.joins_pieces = False
        return old


FIRST_RULES, SECOND_RULES, THIRD_RULES = _FirstRules(), _SecondRules(), _ThirdRules()
_RULES = {each.version: each for each in (FIRST_RULES, SECOND_RULES, THIRD_RULES, TODAYS_RULES)}


def _first_split_of(name: str) -> str | None:
    meanings = dict(zip(SPLITS, SPLITS, strict=True)) | dict.fromkeys(("valid", "val", "dev"), "validation")
    found = {meanings[word] for word in re.split("[^a-z]+", name.lower()) if word in meanings}
    return found.pop() if len(found) == 1 else None


def _with_faults(config: DataConfig, dataset: Dataset) -> Dataset:
    """Marks each corpus with what earlier rules got wrong in it. A task knows its own."""

    def marked(config: DataConfig, corpus: Corpus) -> Corpus:
        fault = _how_it_leaked(config, corpus) if corpus.rules < 3 else None
        return dataclasses.replace(corpus, fault=fault or _how_it_was_misread(config, corpus))

    if isinstance(dataset, Mixture):
        return Mixture(tuple(x._replace(corpus=marked(config.of_source(x.source), x.corpus)) for x in dataset.parts))
    return marked(config, dataset) if isinstance(dataset, Corpus) else dataset


def _how_it_was_misread(config: DataConfig, corpus: Corpus) -> str | None:
    """Version 4 changed only what was misread before, so a source was wrong if that gives other tokens."""
    suffixes = set(map(documents.suffix_of, corpus.files))
    if suffixes & tables.DELIMITERS.keys() and config.encoding != "raw":
        return "a CSV or TSV file was read as plain text, with all its columns"
    if not (corpus.tokenizer.special or suffixes & set(token_files.SUFFIXES)):
        return None
    fingerprints = set()
    for rules in (THIRD_RULES, TODAYS_RULES):
        try:
            fingerprints.add(open_dataset(config, corpus.tokenizer, rules, only=corpus.files).fingerprint)
        except RelposError as error:
            if fingerprints:
                return f"files were read that are refused today ({str(error).rstrip('.')})"
            return None
    if len(fingerprints) > 1:
        return "token files were misread, or start and end tokens were taken for text or cut a chat"
    return None


def _how_it_leaked(config: DataConfig, corpus: Corpus) -> str | None:
    """Says what made the first two versions give wrong results on this source, if anything did."""
    old, splits = _RULES[corpus.rules].find(config), corpus.splits
    if corpus.rules == 1 and len({file.path.resolve() for file in old.files}) < len(old.files):
        return "files behind links were read more than once, so test documents may have been trained on"
    if corpus.rules == 1 and any(file.path.suffix.lower() in (".xz", ".bz2", ".zst", ".parquet") for file in old.files):
        return "compressed files were read as they were, and not unpacked"
    try:
        names_count = find_source(_as_text(config)).split_by is not None
    except RelposError:
        names_count = True
    if names_count and old.split_by is None:
        return "the files' names were ignored, so data that is named as held out was trained on"
    if corpus.how == BY_BYTES:
        sizes = [file.path.stat().st_size for file in old.files]
        return "copies of one file were cut into the splits" if len(set(sizes)) < len(sizes) else None
    if any(np.isin(splits[name].digests(), splits["train"].digests()).any() for name in SPLITS[1:]):
        return "copies of held-out documents were trained on"
    count = sum(len(split.ends) for split in splits.values())
    if old.split_by is None and is_lopsided(count, {name: split.count_bytes() for name, split in splits.items()}):
        return "one split was left with next to none of the text"
    return None
