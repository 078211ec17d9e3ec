"""Encodes text, and counts the bytes that each token stands for, so that bits per byte is exact."""

import collections
import copy
import difflib
import functools
import json
import re
import types
import unicodedata
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, NoReturn, Self

import numpy as np

from relpos_jax.data import tokenizer_files
from relpos_jax.data.ends import Ends, Marks
from relpos_jax.data.words import Words, keeps_words_apart
from relpos_jax.errors import RelposError

_PIECE = 1 << 16
# A tokenizer.json does not say which of its special tokens are BOS and EOS, so they are known by their names.
_BOS = re.compile(r"[^\w/]*(s|bos|(begin|start)\W?of\W?(text|sentence))\W*", re.IGNORECASE)
_END_OF_TEXT = re.compile(r"\W*end\W?of\W?text\W*", re.IGNORECASE)
_EOS = re.compile(r"\W*(/s|eos|end\W?of\W?(text|sentence))\W*", re.IGNORECASE)
_NO_END = re.compile(rf"\W*(unk|pad|mask|cls).*|{_BOS.pattern}", re.IGNORECASE)
_UP_TO_LAST_SAFE_CUT = re.compile(rb".*[!-~](?= [!-~])", re.DOTALL)
_A_WORD = re.compile(rb" [!-~]")


class Change(NamedTuple):
    """Counts the bytes of a text that do not come back from its tokens, and names the first character that does not."""

    bytes: int
    character: str

    def describe(self) -> str:
        return f"{self.character!r} (U+{ord(self.character):04X} {unicodedata.name(self.character, 'with no name')})"


class Encoded(NamedTuple):
    """Holds token ids, and each one's length in bytes. With no `widths`, each token is one byte."""

    ids: np.ndarray
    widths: np.ndarray | None = None
    change: Change | None = None


class Tokenizer:
    """Takes each byte as a token. Other tokenizers derive from this one.

    Attributes:
        ends: How documents start and end. `with_ends` lays a run's settings over the tokenizer's own.
        special: The name of each special token, by its id.
        named_eos: The special tokens whose names say that they end a text, or else a sole special token.
        ordinary_size: The number of its ids, less those that were added to it. A model may lack rows for those.
        spellings: The bytes that each id stands for.
        definition: The JSON from which a Hugging Face tokenizer can be made again.
        joins_pieces: Whether a long document gets the tokens that it would get if it were encoded whole.
    """

    name: str = "bytes"
    vocab_size: int = 256
    ends: Ends = Ends()
    special: Mapping[int, str] = types.MappingProxyType({})
    named_eos: tuple[int, ...] = ()
    spellings: tuple[bytes, ...] = tuple(bytes([i]) for i in range(256))
    definition: str | None = None
    joins_pieces: bool = True

    def __init__(self, vocab_size: int = vocab_size) -> None:
        self.vocab_size = self.ordinary_size = vocab_size  # A task may use only the lowest bytes.

    def with_ends(self, prime: int | None, eos: Sequence[int] | None = None, starts_prompts: bool = True) -> Self:
        """Returns a copy with a run's `data.prime` and `data.eos`. None keeps what the tokenizer has."""
        if prime is not None and prime >= self.vocab_size:
            raise RelposError(f"data.prime is {prime}, but the tokenizer has {self.vocab_size} ids.")
        own = copy.copy(self)
        own.ends = Ends(
            self.ends.start if prime is None else prime, self.ends.stops if eos is None else tuple(eos), starts_prompts
        )
        return own

    @property
    def dtype(self) -> np.dtype:
        """Ids are stored in the smallest little-endian type that holds them all."""
        return np.min_scalar_type(self.vocab_size - 1).newbyteorder("<")

    @property
    def start_token(self) -> int:
        return self.ends.start

    @property
    def bos(self) -> int | None:
        """Gives the start token, if that is a special token and not text."""
        return self.start_token if self.start_token in self.special else None

    @functools.cached_property
    def _separators(self) -> frozenset[int]:
        return frozenset([*self.named(_BOS), *self.named(_END_OF_TEXT)])

    @property
    def marks(self) -> Marks:
        """A BOS or an end-of-text token always separates documents. Any other EOS may only end a turn of a chat."""
        edges = (each for each in (*self.named_eos, self.ends.start, *self.ends.stops[:1]) if each in self.special)
        return Marks(self._separators, frozenset(edges))

    def named(self, pattern: re.Pattern[str]) -> tuple[int, ...]:
        """Returns the special tokens whose names fit, with a space for each mark between their words."""
        return tuple(i for i, name in self.special.items() if pattern.fullmatch(re.sub("[_\u2581]", " ", name)))

    def widths_of(self, ids: np.ndarray, opens_a_document: np.ndarray) -> np.ndarray:
        """Returns how many bytes each token stands for, where its text is not at hand."""
        return np.ones(ids.shape, np.int32)

    def encode(self, chunks: Iterable[bytes]) -> Iterator[Encoded]:
        """Encodes one document, a part at a time."""
        return (self.encode_piece(piece, number > 0) for number, piece in enumerate(self.cut(chunks)))

    def encode_piece(self, piece: bytes, continues: bool) -> Encoded:
        return Encoded(np.frombuffer(piece, np.uint8))

    def cut(self, chunks: Iterable[bytes]) -> Iterable[bytes]:
        """Cuts a document into pieces for `encode_piece`."""
        return chunks

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text that these tokens add to a document that has begun."""
        return bytes(i for i in ids if i < 256).decode(errors="replace")

    def plain_ids(self, text: str, add_special_tokens: bool) -> list[int]:
        """Encodes as transformers does, with no start token unless the tokenizer itself adds one."""
        return list(text.encode(errors="surrogateescape"))

    def prompt_ids(self, text: str) -> list[int]:
        """Returns what the model reads for a prompt, as `ends` says. An empty one always gets the start token."""
        ids = self.plain_ids(text, add_special_tokens=False)
        return self.after_start(ids) if self.ends.starts_prompts or not ids else ids

    def after_start(self, ids: list[int]) -> list[int]:
        """Puts the start token first. As in training, it takes the place of a BOS that the text spells."""
        is_spelt = bool(ids) and (ids[0] == self.bos or ids[0] in self._separators)
        return [self.ends.start, *ids[is_spelt:]]

    def for_transformers(self) -> str | None:
        """Returns its tokenizer.json, in a form that transformers reads."""
        return tokenizer_files.readable(self.definition)


class NoTokenizer(Tokenizer):
    """Stands in where a model has no tokenizer that loads, and says why when it is first needed."""

    def __init__(self, reason: str) -> None:
        super().__init__(vocab_size=2**31)
        self._reason = reason

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RelposError(self._reason)

    encode = plain_ids = decode = _refuse

    def for_transformers(self) -> None:
        return None


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: str, definition: str | None = None) -> None:
        self.name = name
        self.definition, self._library = tokenizer_files.load(name, definition)
        parts = json.loads(self.definition)
        self.special = {each["id"]: each["content"] for each in parts.get("added_tokens", ()) if each["special"]}

        vocabulary = {i: token for token, i in self._library.get_vocab().items()}
        self.vocab_size = max(vocabulary) + 1
        self.ordinary_size = max(vocabulary.keys() - {each["id"] for each in parts.get("added_tokens", ())}) + 1
        tokens = [vocabulary.get(i, "") for i in range(self.vocab_size)]
        byte_level = "ByteLevel" in json.dumps(parts.get("decoder"))
        self.spellings = tuple(tokenizer_files.bytes_of(each, byte_level) for each in tokens)
        self._widths = np.array([len(each) for each in (tokens if byte_level else self.spellings)], np.int32)
        spaces = "\N{LATIN CAPITAL LETTER G WITH DOT ABOVE}" if byte_level else (" ", "\N{LOWER ONE EIGHTH BLOCK}")
        self._has_a_space = np.array([each.startswith(spaces) for each in tokens])
        self._words = Words(self._library, self._widths) if keeps_words_apart(parts, self.vocab_size) else None

        self._newline = self._ids("\n")
        if "\n" not in self._text(self._newline):
            raise RelposError(
                f"The tokenizer {name} cannot spell a newline, so its bits per byte would be too low. "
                "Use one that can spell any text, such as openai-community/gpt2."
            )
        is_sole = len(self.special) == 1 and not self.named(_NO_END)
        self.named_eos = tuple(self.special) if is_sole else self.named(_EOS)
        # With no EOS, the next document's BOS is what follows a document.
        self.ends = Ends(self._newline[-1], (self.named_eos or self.named(_BOS))[:1])

    def widths_of(self, ids: np.ndarray, opens_a_document: np.ndarray) -> np.ndarray:
        adds_a_space = self._widths[self._ids("a")].sum() > 1
        return self._widths[ids] - (adds_a_space & opens_a_document & self._has_a_space[ids])

    def encode_piece(self, piece: bytes, continues: bool) -> Encoded:
        text = piece.decode(errors="surrogateescape")
        self._refuse_raw_bytes(text)
        starts_with_a_word = not continues or _A_WORD.match(piece)
        if self._words and starts_with_a_word and (found := self._words.encode(piece)) is not None:
            return Encoded(found, self._widths[found])
        ids = self._continuing(text) if continues and self.joins_pieces else self._ids(text)
        if (widths := self._exact_widths(text, ids)) is not None:
            return Encoded(np.array(ids, np.int64), widths)
        return Encoded(np.array(ids, np.int64), _stretched(self._widths[ids], len(piece)), self._change(text, ids))

    def cut(self, chunks: Iterable[bytes]) -> Iterable[bytes]:
        return pieces(chunks)

    def decode(self, ids: Sequence[int]) -> str:
        # They are decoded after a newline, because some tokenizers drop a space from the start of a text.
        text = self._text([*self._newline, *(i for i in ids if i < self.vocab_size)])
        return text.partition("\n")[2]

    def plain_ids(self, text: str, add_special_tokens: bool) -> list[int]:
        self._refuse_raw_bytes(text)
        # The library's calls for batches let other threads run.
        return self._library.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def _refuse_raw_bytes(self, text: str) -> None:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RelposError(f"The tokenizer {self.name} needs text, and these raw bytes are not UTF-8.") from None

    def _ids(self, text: str) -> list[int]:
        return self.plain_ids(text, add_special_tokens=False)

    def _text(self, ids: list[int]) -> str:
        return self._library.decode_batch([ids], skip_special_tokens=False)[0]

    def _continuing(self, text: str) -> list[int]:
        """Some tokenizers add a space at the start of a text. It goes to a lead, whose tokens are dropped."""
        for lead in ("\n", "a"):
            of_lead, ids = self._ids(lead), self._ids(lead + text)
            if ids[: len(of_lead)] == of_lead:
                return ids[len(of_lead) :]
        return self._ids(text)

    def _exact_widths(self, text: str, ids: list[int]) -> np.ndarray | None:
        """Returns each token's bytes, if they spell the text but for a space at its start or after a special token."""
        widths = self._widths[ids]

        def fits(run: slice, part: str) -> bool:
            if not ids[run]:
                return not part
            widths[run.start] += len(part.encode()) - widths[run].sum()
            return self._text(ids[run]).lstrip(" ") == part.lstrip(" ")

        if fits(slice(0, None), text):
            return widths
        start = 0
        for i in np.flatnonzero(np.isin(ids, list(self.special))).tolist():
            before, special, text = text.partition(self.special[ids[i]])
            if not (special and fits(slice(start, i), before) and fits(slice(i, i + 1), special)):
                return None
            start = i + 1
        return widths if fits(slice(start, None), text) else None

    def _change(self, text: str, ids: list[int]) -> Change:
        """Finds what the tokens lose of a text. It goes word by word, since the whole would take quadratic time."""
        changed: list[tuple[str, int]] = []
        for word, count in collections.Counter(re.findall(r"\s{1,64}\S{0,64}|\S{1,64}", text)).items():
            back = self.decode(self._continuing(word))
            if back != word:
                edits = difflib.SequenceMatcher(None, word, back, autojunk=False).get_opcodes()
                changed += [(word[i:j], count) for edit, i, j, _, _ in edits if edit != "equal" and i < j]
        if not changed:
            pairs = zip(text.lstrip(" "), self._text(ids).lstrip(" "), strict=False)
            changed = [(next((given for given, back in pairs if given != back), text[-1]), 1)]
        return Change(sum(len(part.encode()) * count for part, count in changed), changed[0][0][0])


def _stretched(widths: np.ndarray, total: int) -> np.ndarray:
    """Returns widths in these proportions that add up to `total`."""
    ends = np.cumsum(widths, dtype=np.int64) * total // max(int(widths.sum()), 1)
    return np.diff(ends, prepend=0)


def pieces(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Cuts a document at single spaces between words, where a cut leaves its tokens as they were."""
    rest = b""
    for chunk in chunks:
        rest += chunk
        while len(rest) > _PIECE:
            safe = _UP_TO_LAST_SAFE_CUT.match(rest, 0, _PIECE)
            cut = safe.end() if safe else character_start(rest, _PIECE)
            yield rest[:cut]
            rest = rest[cut:]
    if rest:
        yield rest


def character_start(utf8: bytes, index: int) -> int:
    """Returns the start of the character that holds the byte at `index`."""
    return next((i for i in range(index, max(index - 4, -1), -1) if utf8[i] & 0xC0 != 0x80), index)


def load_tokenizer(name: str, definition: str | None = None) -> Tokenizer:
    return Tokenizer() if name == "bytes" else HuggingFaceTokenizer(name, definition)
