"""Permutes numbers by a key and with no table, so that an epoch of any size can be shuffled."""

import hashlib

_ROUNDS = 6


def permuted(index: int, count: int, *key: int) -> int:
    """Returns the number at `index` in the order that `key` gives to `range(count)`.

    A Feistel network permutes the numbers below a power of 4. One that lands at `count` or above goes through again.
    """
    bits = ((count - 1).bit_length() + 1) // 2
    while True:
        left, right = divmod(index, 2**bits)
        for turn in range(_ROUNDS):
            left, right = right, left ^ keyed_number(*key, turn, right) % 2**bits
        if (index := left * 2**bits + right) < count:
            return index


def keyed_number(*key: int) -> int:
    """Returns 64 random bits that depend only on `key`, in every version of Python and NumPy."""
    return int.from_bytes(hashlib.sha256(",".join(map(str, key)).encode()).digest()[:8])
