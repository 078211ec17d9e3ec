"""Reads the .idx file that Megatron writes beside a .bin file. It gives the ids' type, and where the documents end.

After the header come the length of each sequence (int32), its place in the .bin file (int64), and the number of
each document's first sequence (int64), all little-endian.
"""

import struct
from typing import NamedTuple

import numpy as np

from relpos_jax.errors import RelposError

# The header has a magic string, a version, a code for the type, the count of sequences, and that of documents plus one.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\0\0"
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class Idx(NamedTuple):
    dtype: np.dtype
    tokens: int
    document_ends: np.ndarray


def parse_idx(path: str, content: bytes) -> Idx:
    try:
        magic, version, code, sequences, documents = _HEADER.unpack_from(content)
        if (magic, version) != (_MAGIC, 1) or code not in _DTYPES:
            raise ValueError("it has another header")
        ends = np.append(0, np.cumsum(np.frombuffer(content, "<i4", sequences, _HEADER.size), dtype=np.int64))
        firsts = np.frombuffer(content, "<i8", documents, _HEADER.size + 12 * sequences)
        return Idx(np.dtype(_DTYPES[code]), int(ends[-1]), ends[firsts])
    except (struct.error, ValueError, IndexError, OverflowError) as error:
        raise RelposError(f"{path} is not a whole index of token ids, as Megatron writes one: {error}.") from None
