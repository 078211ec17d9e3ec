"""Records what a run trained on, so that any later score can leave that out, even once the data is gone.

A run stores its records in an .npz file. That has `manifest`, which is JSON, and for each record N the arrays
`documents_N` and `passages_N`. Format 2 adds the records that have a `stride`, and may hold those of format 1 too.
"""

import dataclasses
import functools
import io
import json
import zipfile
from collections.abc import Callable, Iterable
from typing import NamedTuple, Self

import numpy as np
from etils import epath

from relpos_jax import storage
from relpos_jax.data import cached
from relpos_jax.data.passages import Text, distinct, in_blocks
from relpos_jax.data.split import digest_of
from relpos_jax.errors import DamagedError, RelposError

FORMAT_VERSION = 2

# A record has a passage for every so many bytes of its text: about this many in all, or one for so many tokens.
_PASSAGES_SAMPLED, _MOST_TOKENS_APART = 2**17, 256


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedOn:
    """Records one corpus's training split, or the problems that a run drew from a task.

    Attributes:
        fingerprint: The corpus's fingerprint.
        documents: The digest of each problem or, in format 1, of each document.
        passages: The hashes of the long passages at every `stride` bytes of each document, as passages.py makes them.
        ceiling: A record of format 1 has this in place of a stride. old_records.py reads such a record.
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

        (passages,) = cached.arrays("overlaps", ["sample", fingerprint], sample)
        return cls(fingerprint, np.zeros(0, np.uint64), passages, stride=stride, named=named, open=lambda: text)

    @classmethod
    def of_problems(cls, digests: Iterable[int]) -> Self:
        return cls("", np.unique(np.fromiter(digests, np.uint64)), np.zeros(0, np.uint64))

    @property
    def is_of_a_task(self) -> bool:
        return not (self.ceiling or self.stride)

    @functools.cached_property
    def digest(self) -> str:
        """Any two records of the same data have the same digest, in either format."""
        return self.fingerprint or str(digest_of(self.documents))

    def has_problem(self, digest: int) -> bool:
        place = np.searchsorted(self.documents, np.uint64(digest))
        return bool(self.documents[place : place + 1].tolist() == [digest])


class Stored(NamedTuple):
    """A run's file holds the records of its first `steps`, and names the models whose training data is not known."""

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
