"""Encodes a corpus's documents on every core, in bounded memory."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from relpos_jax.data.splitter import Assigned
from relpos_jax.data.tokenizers import Encoded, Tokenizer
from relpos_jax.pools import map_ahead
from relpos_jax.runtime import usable_cores

_BYTES_AT_A_TIME = 1 << 18

# Threads share Python's lock, and so keep only a few cores busy. Processes take some seconds to start.
_LEAST_BYTES_FOR_PROCESSES = 1 << 27

_of_this_process = Tokenizer()


class _Piece(NamedTuple):
    """Holds a part of the document with this `number`. The document is without its chunks here."""

    number: int
    document: Assigned
    continues: bool
    text: bytes


def encode_documents(
    documents: Iterable[Assigned], tokenizer: Tokenizer, size: int
) -> Iterator[tuple[Assigned, Iterator[Encoded]]]:
    """Gives each document with its tokens, in order. `size` is the bytes of them all."""
    cores = usable_cores()
    encode: Callable[[list[_Piece]], list[tuple[_Piece, Encoded]]] = _encode
    if tokenizer.definition is None or size < _LEAST_BYTES_FOR_PROCESSES:
        pool, encode = ThreadPoolExecutor(cores), functools.partial(_encode, tokenizer=tokenizer)
    else:
        from joblib.externals import loky  # Python's own pool would run the user's script again in each process.

        pool = loky.ProcessPoolExecutor(cores, initializer=_keep, initargs=(tokenizer,))
    encoded = itertools.chain.from_iterable(map_ahead(pool, encode, _batches(documents, tokenizer), ahead=2 * cores))
    for (_, document), own in itertools.groupby(encoded, key=lambda pair: pair[0][:2]):
        yield document, (part for _, part in own)


def _batches(documents: Iterable[Assigned], tokenizer: Tokenizer) -> Iterator[list[_Piece]]:
    batch, size = [], 0
    for number, document in enumerate(documents):
        for place, text in enumerate(tokenizer.cut(document.chunks)):
            batch.append(_Piece(number, document._replace(chunks=()), place > 0, text))
            if (size := size + len(text)) >= _BYTES_AT_A_TIME:
                yield batch
                batch, size = [], 0
    yield batch


def _keep(tokenizer: Tokenizer) -> None:
    global _of_this_process
    _of_this_process = tokenizer


def _encode(batch: list[_Piece], tokenizer: Tokenizer | None = None) -> list[tuple[_Piece, Encoded]]:
    encode = (tokenizer or _of_this_process).encode_piece
    return [(piece._replace(text=b""), encode(piece.text, piece.continues)) for piece in batch]
