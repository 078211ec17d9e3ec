"""A small record of what a run trained on, by which any later score can leave that out, even once the data is gone.

A run stores its records in an .npz file. That has `manifest`, which is JSON, and for each record N the arrays
`documents_N` and `passages_N`. Format 2 adds the records that have a `stride`, and may hold those of format 1 too.
"""

import dataclasses
import functools
import io
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, Self

import numpy as np
from etils import epath

from relpos_jax import storage
from relpos_jax.data import cached
from relpos_jax.data.passages import Text, distinct, in_blocks
from relpos_jax.data.split import Split, digest_of
from relpos_jax.errors import DamagedError, RelposError

FORMAT_VERSION = 2

# A record has a passage for every so many bytes of its text: about this many in all, or one for so many tokens.
_PASSAGES_SAMPLED, _MOST_TOKENS_APART = 2**17, 256


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedOn:
    """The record of one corpus's training split, or of the problems that a run drew from a task.

    Attributes:
        fingerprint: That of the corpus.
        documents: The digest of each problem or, in format 1, of each document.
        passages: The hashes of the long passages at every `stride` bytes of each document, as passages.py makes them.
        ceiling: In format 1, which has no stride, `passages` are those of tokens, and all of them up to this hash.
        named: The corpus's name, if it is one that we know by name.
        open: Returns the training text, or None if it has changed or gone. Only then does the sample serve.
    """

    fingerprint: str
    documents: np.ndarray
    passages: np.ndarray
    ceiling: int = 0
    stride: int = 0
    named: str = ""
    open: Callable[[], Text | None] = lambda: None

    @classmethod
    def of_text(cls, text: Text, fingerprint: str, named: str) -> Self:
        tokens_apart = min(len(text.split) / _PASSAGES_SAMPLED, _MOST_TOKENS_APART)
        stride = max(round(tokens_apart * text.rough_size / len(text.split)), 1)

        def sample() -> list[np.ndarray]:
            return [distinct(np.concatenate(list(in_blocks(text, lambda block: block.cells(stride).long))))]

        (passages,) = cached.read_or_make(["sample", fingerprint], sample)
        return cls(fingerprint, np.zeros(0, np.uint64), passages, stride=stride, named=named, open=lambda: text)

    @classmethod
    def of_problems(cls, digests: Iterable[int]) -> Self:
        return cls("", np.unique(np.fromiter(digests, np.uint64)), np.zeros(0, np.uint64))

    @property
    def is_of_a_task(self) -> bool:
        return not (self.ceiling or self.stride)

    @functools.cached_property
    def digest(self) -> str:
        """The same for any two records of the same data, in either format."""
        return self.fingerprint or str(digest_of(self.documents))

    def has_problem(self, digest: int) -> bool:
        place = np.searchsorted(self.documents, np.uint64(digest))
        return bool(self.documents[place : place + 1].tolist() == [digest])

    def has_documents(self, split: Split) -> np.ndarray:
        """Returns, for each document, whether a record of format 1 has it or a quarter of its passages."""
        is_a_copy = np.isin(split.digests(), self.documents)
        if not self.passages.size:
            return is_a_copy
        documents, hashes = map(np.concatenate, zip(*_sample(split, self.ceiling), strict=True))

        def count(documents: np.ndarray) -> np.ndarray:
            return np.bincount(documents.astype(np.int64), minlength=len(split.ends))

        of_distinct, each_once = np.unique(np.stack([documents.astype(np.uint64), hashes]), axis=1)
        seen = count(of_distinct[np.isin(each_once, self.passages)])
        is_varied = 2 * count(of_distinct) > count(documents)  # One that only repeats itself has too little to go by.
        return is_a_copy | (is_varied & (seen >= count(of_distinct) / 4))


class Stored(NamedTuple):
    """What a run's file holds: the records of its first `steps`, and the models whose training data is not known."""

    records: tuple[TrainedOn, ...]
    unknown: tuple[str, ...]
    steps: int

    @property
    def identity(self) -> object:
        return [each.digest for each in self.records], self.unknown, self.steps

    def to_bytes(self) -> bytes:
        in_manifest = ("fingerprint", "ceiling", "stride", "named")
        records = [{name: getattr(each, name) for name in in_manifest} for each in self.records]
        manifest = {"format_version": FORMAT_VERSION, "steps": self.steps, "unknown": self.unknown, "records": records}
        arrays = {"manifest": np.array(json.dumps(manifest))}
        for i, each in enumerate(self.records):
            arrays |= {f"documents_{i}": each.documents, f"passages_{i}": each.passages}
        np.savez(content := io.BytesIO(), allow_pickle=False, **arrays)
        return content.getvalue()

    @classmethod
    def read(cls, path: epath.Path) -> Self:
        try:
            arrays = np.load(io.BytesIO(path.read_bytes()))
            manifest = json.loads(str(arrays["manifest"]))
            storage.check_version(manifest, FORMAT_VERSION, path)
            records = [
                TrainedOn(documents=arrays[f"documents_{i}"], passages=arrays[f"passages_{i}"], **each)
                for i, each in enumerate(manifest["records"])
            ]
            return cls(tuple(records), tuple(manifest["unknown"]), manifest["steps"])
        except RelposError:  # A newer format is no damage.
            raise
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
            raise DamagedError(f"{path} is damaged: {error}") from None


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
