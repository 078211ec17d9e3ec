"""Tokenizers that know how many bytes each token stands for, so that bits per byte is exact."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from relpos_jax.errors import RelposError

# Token ids, and each one's length in bytes. None means one byte each.
Encoded = tuple[np.ndarray, np.ndarray | None]

_PIECE = 1 << 16
_UP_TO_LAST_SAFE_CUT = re.compile(rb".*[!-~](?= [!-~])", re.DOTALL)


class Tokenizer:
    """Bytes, and the base of other tokenizers.

    Attributes:
        prime: The token that stands before each document, so that its first token is scored too.
        definition: The JSON from which a Hugging Face tokenizer can be made again.
    """

    vocab_size: int = 256
    prime: int = ord("\n")
    definition: str | None = None

    def encode(self, chunks: Iterable[bytes]) -> Iterator[Encoded]:
        """Encodes one document, a part at a time."""
        return ((np.frombuffer(chunk, np.uint8), None) for chunk in chunks)

    def decode(self, ids: Sequence[int]) -> str:
        return bytes(i for i in ids if i < 256).decode(errors="replace")


class HuggingFaceTokenizer(Tokenizer):
    def __init__(self, name: str, definition: str | None = None) -> None:
        try:
            import tokenizers
        except ImportError:
            raise RelposError(f"data.tokenizer = {name!r} needs relpos_jax's extra 'tokenizers'.") from None
        try:
            if definition is None and name.endswith(".json"):
                definition = Path(name).expanduser().read_text("utf-8-sig")
            library = tokenizers.Tokenizer
            loaded = library.from_pretrained(name) if definition is None else library.from_str(definition)
            loaded.truncation = loaded.padding = None
            self._compiled = loaded.compile()
        except Exception as error:  # The library raises plain Exceptions.
            raise RelposError(f"data.tokenizer: could not load {name}: {error}") from None
        self.name, self.definition = name, json.dumps(json.loads(loaded.to_str()), sort_keys=True)
        vocabulary = self._compiled.get_vocab()
        self.vocab_size = max(vocabulary.values()) + 1
        byte_level = "ByteLevel" in json.dumps(json.loads(self.definition)["decoder"])
        self._widths = np.zeros(self.vocab_size, np.int32)
        for token, i in vocabulary.items():
            spelt = re.sub("^<0x..>$", "?", token).replace("\N{LOWER ONE EIGHTH BLOCK}", " ")
            self._widths[i] = len(token) if byte_level else len(spelt.encode())
        self.prime = int(self._encode(b"\n")[0][-1])

    def encode(self, chunks: Iterable[bytes]) -> Iterator[Encoded]:
        return (self._encode(piece) for piece in _pieces(chunks))

    def decode(self, ids: Sequence[int]) -> str:
        return self._compiled.decode([i for i in ids if i < self.vocab_size], skip_special_tokens=False)

    def _encode(self, piece: bytes) -> Encoded:
        try:
            text = piece.decode()
        except UnicodeDecodeError:
            raise RelposError(f"The tokenizer {self.name} needs text, and these raw bytes are not UTF-8.") from None
        ids = self._compiled.encode(text, add_special_tokens=False).ids
        if not ids or self.decode(ids).lstrip(" ") != text.lstrip(" "):
            raise RelposError(
                f"The tokenizer {self.name} loses part of the text that starts {text[:30]!r}, so its bits per byte "
                "would be too low. Use one that can spell any text, such as openai-community/gpt2."
            )
        widths = self._widths[ids]
        widths[0] += len(piece) - widths.sum()  # Some tokenizers add a space at the start.
        return np.array(ids), widths


def _pieces(chunks: Iterable[bytes]) -> Iterator[bytes]:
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
    """The start of the character that holds the byte at `index`."""
    return next((i for i in range(index, max(index - 4, -1), -1) if utf8[i] & 0xC0 != 0x80), index)


def load_tokenizer(name: str, definition: str | None = None) -> Tokenizer:
    return Tokenizer() if name == "bytes" else HuggingFaceTokenizer(name, definition)
