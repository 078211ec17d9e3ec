"""Loads a tokenizer.json, whichever version of the `tokenizers` library wrote it.

We need the library below 1.0, because 1.0 cannot train a tokenizer. That cannot read the files that 1.0 writes, as
runs of the first release and some models have. So such a file is turned back into the older form.
"""

import functools
import json
import re
from typing import Any

from relpos_jax import storage
from relpos_jax.errors import RelposError

Json = dict[str, Any]

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}

# A byte-level vocabulary writes these bytes, which do not print, as the characters from U+0100 on.
_UNPRINTED = dict(enumerate([*range(0x21), *range(0x7F, 0xA1), 0xAD], 0x100))


def load(name: str, definition: str | None) -> tuple[str, Any]:
    """Returns the definition, which is read from the file or the hub unless it is given, and the library's tokenizer.

    The definition is the file's own JSON and not the library's rewriting of it, so an upgrade changes no fingerprint.
    """
    import huggingface_hub
    import tokenizers

    try:
        if definition is None:
            repository, _, revision = name.partition("@")
            path = name
            if not name.endswith(".json"):
                path = huggingface_hub.hf_hub_download(repository, "tokenizer.json", revision=revision or None)
            definition = json.dumps(json.loads(storage.resolve(path).read_bytes()), sort_keys=True)
        return definition, tokenizers.Tokenizer.from_str(readable(definition))
    except Exception as error:  # The libraries raise plain Exceptions.
        raise RelposError(f"data.tokenizer: could not load {name}: {error}") from None


def byte_level_bpe(vocab: dict[str, int], merges: list[list[str]]) -> str:
    """Returns a tokenizer.json. The library's own has fields that change with its version, as a fingerprint would."""
    parts = {"version": "1.0", "added_tokens": [], "pre_tokenizer": _BYTE_LEVEL, "decoder": _BYTE_LEVEL}
    return json.dumps(parts | {"model": {"type": "BPE", "vocab": vocab, "merges": merges}}, sort_keys=True)


@functools.lru_cache(maxsize=2)
def readable(definition: str | None) -> str:
    """Returns a tokenizer.json that our library and transformers read. With no `definition`, tokens are bytes."""
    if definition is None:
        letters = {byte: letter for letter, byte in _UNPRINTED.items()}
        definition = byte_level_bpe({chr(letters.get(i, i)): i for i in range(256)}, [])
    parts = json.loads(definition) | {"truncation": None, "padding": None}
    return json.dumps(in_the_older_form(parts) if parts.get("version") == "2.0" else parts)


def bytes_of(token: str, is_byte_level: bool) -> bytes:
    """Returns the bytes that an entry of a vocabulary stands for."""
    if is_byte_level and max(latin := token.translate(_UNPRINTED), default="") <= "\xff":
        return latin.encode("latin-1")
    if re.fullmatch("<0x[0-9A-F]{2}>", token):
        return bytes.fromhex(token[3:5])
    return token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()


def own_bos(name: str) -> int | None:
    """Returns the token that the tokenizer itself puts before a text, if it puts one."""
    _, tokenizer = load(name, None)
    bare, full = (list(tokenizer.encode("a", add_special_tokens=each).ids) for each in (False, True))
    return full[0] if full[:1] != bare[:1] else None


def in_the_older_form(new: Json) -> Json:
    """Rewrites version 2.0 of the file as version 1.0, where the marking of spaces and bytes were pre-tokenizers."""
    model, marking = dict(new["model"]), new.get("piece_normalizer") or {}
    steps = [_older_step(new["pre_tokenizer"])] if new.get("pre_tokenizer") else []
    if marking.get("type") == "Metaspace":
        spaces = {"replacement": marking["replacement"], "prepend_scheme": marking["prepend"], "split": False}
        steps.insert(0, {"type": "Metaspace", **spaces})
    if model.pop("byte_level", False):
        byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
        steps.append(byte_level)
        if marking.get("type") == "PrefixSpace":  # It came only from a ByteLevel that stood alone.
            steps = [byte_level | {"add_prefix_space": True, "use_regex": len(steps) > 1}]
    return {
        "version": "1.0",
        "added_tokens": [{k: v for k, v in each.items() if k != "control"} for each in new["added_tokens"]],
        "normalizer": _older_step(new.get("normalizer")),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "decoder": _older_step(new.get("decoder")),
        "model": model,
    }


def _older_step(step: object) -> object:
    """In the older form a pattern names no syntax, and a `Split` always says what it does with a match."""
    if isinstance(step, list):
        return [_older_step(each) for each in step]
    if not isinstance(step, dict):
        return step
    if isinstance(step.get("Regex"), dict):
        return {"Regex": step["Regex"]["pattern"]}
    defaults = {"behavior": "Isolated", "invert": False} if step.get("type") == "Split" else {}
    return defaults | {key: _older_step(value) for key, value in step.items()}
