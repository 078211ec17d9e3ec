"""Defines our tasks. In the examples, answers are in brackets, and the newline that ends the last is left out."""

import numpy as np

from relpos_jax.arrays import ceil_div
from relpos_jax.data.tasks.registry import Pair, register_task
from relpos_jax.errors import RelposError

_LETTERS = "abcdefghijklmnop"
_RECALL_KEYS = "ABCD"
_LAG = 5
_MOST_ITEMS = 8
# The symbols are the 150 lowest bytes but for "=", the newline and 0, which is left free to be a start token.
_SYMBOLS_VOCAB_SIZE = 153
_SYMBOLS = np.setdiff1d(np.arange(_SYMBOLS_VOCAB_SIZE), list(b"=\n\0")).astype(np.uint8)


def _digits(rng: np.random.Generator, count: int) -> str:
    return rng.integers(ord("0"), ord("9") + 1, count, dtype=np.uint8).tobytes().decode()


def _distinct_symbols(rng: np.random.Generator, count: int) -> np.ndarray:
    if count > len(_SYMBOLS):
        raise RelposError(f"It has only {len(_SYMBOLS)} different symbols.")
    return rng.permutation(_SYMBOLS)[:count]


def _scattered(rng: np.random.Generator, items: list[str], dots: int) -> str:
    """Puts the items, in their order, at random places among the dots."""
    pieces = ["."] * (len(items) + dots)
    for place, item in zip(np.sort(rng.choice(len(pieces), len(items), replace=False)), items, strict=True):
        pieces[place] = item
    return "".join(pieces)


@register_task("copy")
def copy(rng: np.random.Generator, size: int) -> Pair:
    """Copies `size` digits: 3141=[3141]."""
    digits = _digits(rng, size)
    return f"{digits}=", f"{digits}\n"


@register_task("reverse")
def reverse(rng: np.random.Generator, size: int) -> Pair:
    """Reverses `size` digits: 3141=[1413]."""
    digits = _digits(rng, size)
    return f"{digits}=", f"{digits[::-1]}\n"


@register_task("binary_copy")
def binary_copy(rng: np.random.Generator, size: int) -> Pair:
    """Copies bits: 0110=[0110]. This and the next four are from Huang et al. (2025)."""
    bits = rng.integers(ord("0"), ord("1") + 1, size, dtype=np.uint8).tobytes()
    return bits + b"=", bits + b"\n"


@register_task("unique_copy", vocab_size=_SYMBOLS_VOCAB_SIZE)
def unique_copy(rng: np.random.Generator, size: int) -> Pair:
    """Copies symbols, of which none comes twice: qex=[qex]."""
    symbols = _distinct_symbols(rng, size).tobytes()
    return symbols + b"=", symbols + b"\n"


@register_task("sort", vocab_size=_SYMBOLS_VOCAB_SIZE)
def sort(rng: np.random.Generator, size: int) -> Pair:
    """Sorts symbols, of which none comes twice: qex=[eqx]."""
    symbols = _distinct_symbols(rng, size)
    return symbols.tobytes() + b"=", np.sort(symbols).tobytes() + b"\n"


@register_task("binary_majority")
def binary_majority(rng: np.random.Generator, size: int) -> Pair:
    """Names the commoner bit: 01101=[1]. Every number of ones is as likely, except a tie."""
    while 2 * (ones := int(rng.integers(size + 1))) == size:
        pass
    bits = (rng.permutation(size) < ones).astype(np.uint8) + ord("0")
    return bits.tobytes() + b"=", f"{int(2 * ones > size)}\n"


@register_task("majority")
def majority(rng: np.random.Generator, size: int) -> Pair:
    """Names the commonest of 26 letters, which has no tie: banana=[a]."""
    while True:
        letters = rng.integers(ord("a"), ord("z") + 1, size, dtype=np.uint8)
        counts = np.bincount(letters)
        if np.count_nonzero(counts == counts.max()) == 1:
            return letters.tobytes() + b"=", f"{chr(counts.argmax())}\n"


@register_task("addition")
def addition(rng: np.random.Generator, size: int) -> Pair:
    """Adds two numbers of `size` digits each: 314+159=[473]."""
    a, b = (str(rng.integers(size > 1, 10)) + _digits(rng, size - 1) for _ in range(2))
    total, carry = [], 0
    for x, y in zip(a[::-1], b[::-1], strict=True):  # By hand, because Python's int() stops at 4,300 digits.
        carry, digit = divmod(int(x) + int(y) + carry, 10)
        total.append(str(digit))
    return f"{a}+{b}=", "1" * carry + "".join(total[::-1]) + "\n"


@register_task("selective_copy")
def selective_copy(rng: np.random.Generator, size: int) -> Pair:
    """Copies the digits, which are half of `size` tokens, up to 8: .3..14.1=[3141]. It follows Gu and Dao (2023)."""
    digits = _digits(rng, min(ceil_div(size, 2), _MOST_ITEMS))
    return _scattered(rng, list(digits), size - len(digits)) + "=", f"{digits}\n"


@register_task("lag", size=32, shows_answers=False)
def lag(rng: np.random.Generator, size: int) -> list[Pair]:
    """After each of `size` letters, names the one 5 before it, or "-" if there is none."""
    letters = [_LETTERS[i] for i in rng.integers(len(_LETTERS), size=size)]
    return list(zip(letters, ["-"] * _LAG + letters, strict=False))


@register_task("flip_flop", size=24)
def flip_flop(rng: np.random.Generator, size: int) -> list[Pair]:
    """Has a write, then `size` instructions to write, ignore or read a bit, ending in a read: w1i0i0r[1]w0i1r[0].

    Writes and reads thin out as the size grows, so that the bit lies further back. At size 24 each is a tenth of
    all, as Liu et al. (2023) trained, and at 240 a hundredth, as in their sparse test.
    """
    rate = min(2.4 / size, 0.25)
    instructions = ["w", *rng.choice(list("wri"), size - 1, p=[rate, rate, 1 - 2 * rate]).tolist(), "r"]
    pairs: list[Pair] = []
    stored = ""
    for instruction, bit in zip(instructions, map(str, rng.integers(2, size=size + 1).tolist()), strict=True):
        if instruction == "w":
            stored = bit
        pairs.append(("r", stored) if instruction == "r" else (instruction + bit, ""))
    return pairs


@register_task("multi_recall", size=32)
def multi_recall(rng: np.random.Generator, size: int) -> list[Pair]:
    """Asks about each of up to 8 pairs within `size` tokens: .c7..b2.=b[2]c[7]. It follows Arora et al. (2023)."""
    count = min(ceil_div(size, 4), _MOST_ITEMS)
    keys = [_LETTERS[i] for i in rng.choice(len(_LETTERS), count, replace=False)]
    pairs = list(zip(keys, _digits(rng, count), strict=True))
    context = _scattered(rng, [key + value for key, value in pairs], max(size - 2 * count, 0))
    return [(f"{context}=", ""), *(pairs[i] for i in rng.permutation(count))]


@register_task("passkey", size=64, in_haystack=True)
def passkey(rng: np.random.Generator, size: int) -> list[Pair]:
    """Hides "The passkey is 31415." in text, and asks for the digits. It follows Mohtashami and Jaggi (2023)."""
    cue, key = "\nThe passkey is ", str(rng.integers(10_000, 100_000))
    return [(f"{cue}{key}.\n", ""), (cue, key)]


def _recall(rng: np.random.Generator, size: int, follow_ups: int) -> list[Pair]:
    """Asks at distance `size`, then about each other key whose value is within `follow_ups` tokens.

    The pair asked about is equally likely to be any of those near enough, so its place gives nothing away.
    """
    keys = [_RECALL_KEYS[i] for i in rng.permutation(len(_RECALL_KEYS))]
    values = _digits(rng, len(keys))
    table = "".join(key + value for key, value in zip(keys, values, strict=True))
    order = sorted(rng.permutation(len(keys)), key=lambda i: 2 * i + 1 + size < len(table))
    context = table.ljust(2 * order[0] + 1 + size, ".")

    questions: list[Pair] = []
    for i in order:
        distance = len(context) + 2 * len(questions) - (2 * i + 1)
        if not questions or distance <= follow_ups:
            questions.append((keys[i].lower(), values[i]))
    return [(context, ""), *questions]


def _recall_in_training(rng: np.random.Generator, largest: int) -> list[Pair]:
    return _recall(rng, int(rng.integers(1, largest + 1)), follow_ups=largest)


@register_task("recall", in_training=_recall_in_training)
def recall(rng: np.random.Generator, size: int) -> list[Pair]:
    """Asks for a key's value at a distance of `size` from it: C7B2D5A0......b[2]."""
    return _recall(rng, size, follow_ups=0)
