"""Looks for trained text by a record of format 1, which has digests of whole documents and hashes of runs of tokens."""

from collections.abc import Iterator

import numpy as np

from relpos_jax.data.split import Split
from relpos_jax.data.trained_on import TrainedOn


def has_documents(record: TrainedOn, split: Split) -> np.ndarray:
    """Returns, for each document, whether the record has it or a quarter of its passages."""
    is_a_copy = np.isin(split.digests(), record.documents)
    if not record.passages.size:
        return is_a_copy
    documents, hashes = map(np.concatenate, zip(*_sample(split, record.ceiling), strict=True))

    def count(documents: np.ndarray) -> np.ndarray:
        return np.bincount(documents.astype(np.int64), minlength=len(split.ends))

    of_distinct, each_once = np.unique(np.stack([documents.astype(np.uint64), hashes]), axis=1)
    seen = count(of_distinct[np.isin(each_once, record.passages)])
    is_varied = 2 * count(of_distinct) > count(documents)  # One that only repeats itself has too little to go by.
    return is_a_copy | (is_varied & (seen >= count(of_distinct) / 4))


def _sample(split: Split, ceiling: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields the document and the hash of each passage that format 1 would sample."""
    length, multiplier, at_a_time = 128 if split.widths is None else 32, 0x9E3779B97F4A7C15, 1 << 20
    for first in range(0, len(split), at_a_time):
        hashes = split.tokens[first : first + at_a_time + length - 1].astype(np.uint64) + np.uint64(1)
        for span in 2 ** np.arange(length.bit_length() - 1):  # A polynomial hash, of twice as many tokens each time.
            hashes = hashes[:-span] * np.uint64(pow(multiplier, int(span), 2**64)) + hashes[span:]
        hashes *= np.uint64(multiplier)
        (places,) = np.nonzero(hashes <= np.uint64(ceiling))
        documents = np.searchsorted(split.ends, first + places, side="right")
        is_inside = first + places + length <= split.ends[documents]
        yield documents[is_inside], hashes[places[is_inside]]
