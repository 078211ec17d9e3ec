"""Checks for trained text. Every split that is scored, and every problem of the harness, goes through here."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from relpos_jax.data import cached
from relpos_jax.data.corpus import Corpus, HeldOut
from relpos_jax.data.dataset import Dataset, parts_of
from relpos_jax.data.mixture import Mixture
from relpos_jax.data.overlap import Overlap, find_overlaps
from relpos_jax.data.passages import Text
from relpos_jax.data.split import Split, digest_of
from relpos_jax.data.tasks import Task
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.data.trained_on import TrainedOn

log = logging.getLogger(__name__)


def leave_out(datasets: Sequence[Dataset], records: Sequence[TrainedOn], is_complete: bool) -> list[Dataset]:
    """Returns the datasets with held-out splits that lack what the records have. Their batches stay the same.

    All the corpora are checked together, in one pass over the training text for each split that is asked for.

    Args:
        is_complete: Whether the records hold all that the weights were trained on.
    """
    records = with_texts(records, lambda: datasets)
    corpora = {each.fingerprint: each for each in corpora_in(datasets)}

    @functools.cache
    def overlaps(name: str) -> dict[str, Overlap]:
        scored = {key: each.text(name) for key, each in sorted(corpora.items()) if name in each.splits}
        return dict(zip(scored, _overlaps(list(scored.values()), records), strict=True))

    @functools.cache
    def held_out(fingerprint: str, name: str) -> HeldOut:
        whole = (corpus := corpora[fingerprint]).splits[name]
        if name == "train" and any(each.fingerprint == fingerprint for each in records):
            return HeldOut(whole, 1.0)
        overlap = overlaps(name)[fingerprint]
        share = (len(whole) - int((overlap.ends - overlap.starts).sum())) / len(whole)
        if not share or name == "train":  # To ask for that split is to ask for trained text.
            return HeldOut(whole, share if share or is_complete else None)
        others = [each for each in records if not _is_published_with(each, corpus, name)]
        if len(others) < len(records):
            (overlap,) = _overlaps([corpus.text(name)], others)
        return HeldOut(whole.keep(overlap.starts, overlap.ends), share, _describe(whole, overlap))

    def checked(dataset: Any) -> Any:
        if isinstance(dataset, Mixture):
            return dataset.map(checked)
        if isinstance(dataset, Task):
            of_tasks = tuple(each for each in records if each.is_of_a_task)
            return dataclasses.replace(dataset, history=of_tasks) if of_tasks else dataset
        return dataclasses.replace(dataset, without_trained=functools.partial(held_out, dataset.fingerprint))

    return [checked(each) for each in datasets]


def with_texts(records: Iterable[TrainedOn], opened: Callable[[], Sequence[Dataset]]) -> tuple[TrainedOn, ...]:
    """Returns records that look for their text in the datasets first. `opened` is called only if a text is needed."""
    texts = functools.cache(
        lambda: {each.fingerprint: each.text("train") for each in corpora_in(opened()) if "train" in each.splits}
    )

    def open_text(record: TrainedOn) -> Text | None:
        return texts().get(record.fingerprint) or record.open()

    return tuple(dataclasses.replace(each, open=functools.partial(open_text, each)) for each in records)


def corpora_in(datasets: Iterable[Dataset]) -> list[Corpus]:
    return [data for each in datasets for *_, data in parts_of(each) if isinstance(data, Corpus)]


def are_trained(texts: Sequence[str], records: Sequence[TrainedOn]) -> list[bool]:
    """Returns, for each text, whether most of it was trained on."""
    if not texts:
        return []
    encoded, tokenizer = [f"{text}\n".encode(errors="replace") for text in texts], Tokenizer()
    split = Split(np.frombuffer(b"".join(encoded), np.uint8), np.cumsum([*map(len, encoded)]), tokenizer.start_token)
    identity = f"{digest_of(split.tokens)} {digest_of(split.ends)}"
    return _overlaps([Text(identity, split, tokenizer)], records)[0].is_mostly_trained.tolist()


def _is_published_with(record: TrainedOn, corpus: Corpus, name: str) -> bool:
    """A corpus that we know by name keeps its split beside its own training text, as published scores do."""
    is_its_own = record.named == corpus.name or record.fingerprint == corpus.fingerprint
    return corpus.is_named and name != "all" and is_its_own


def _overlaps(scored: Sequence[Text], records: Sequence[TrainedOn]) -> list[Overlap]:
    """Returns each text's overlap, from the cache if it can, so that no training text need be opened."""
    records = sorted((each for each in records if not each.is_of_a_task), key=lambda each: each.digest)
    if not records:
        ends = [each.split.ends for each in scored]
        return [Overlap(np.append(0, each[:-1]), each, np.zeros(len(each), bool)) for each in ends]
    key = [[each.identity for each in scored], [each.digest for each in records]]
    if not (arrays := cached.arrays_if_stored("overlaps", [*key, []])):
        texts = [each.open() for each in records]
        if gone := [each for each, text in zip(records, texts, strict=True) if not text]:
            log.warning("Some training text has changed or gone, so a short excerpt of it may be scored.")

        def find() -> list[np.ndarray]:
            log.info("Looking for trained text in %s tokens.", f"{sum(len(each.split) for each in scored):,}")
            return list(itertools.chain(*find_overlaps(scored, list(filter(None, texts)), gone)))

        arrays = cached.arrays("overlaps", [*key, [each.digest for each in gone]], find)
    return [Overlap(*arrays[at : at + len(Overlap._fields)]) for at in range(0, len(arrays), len(Overlap._fields))]


def _describe(whole: Split, overlap: Overlap) -> str | None:
    """Says what is left out, if anything is."""
    documents = np.searchsorted(whole.ends, overlap.starts, side="right")
    kept = np.bincount(documents, overlap.ends - overlap.starts, len(whole.ends))
    dropped, cut = int((kept == 0).sum()), int(((kept > 0) & (kept < whole.document_lengths())).sum())
    sentences = []
    if dropped:
        sentences.append(f"{dropped:,} of the {len(kept):,} documents were trained on, and are left out.")
    if cut:
        sentences.append(f"Passages of {cut:,} of the {len(kept):,} documents were trained on, and are cut out.")
        sentences.append(f"In all, {100 * (1 - kept.sum() / len(whole)):.3g}% of the text is left out.")
    return " ".join(sentences) or None
