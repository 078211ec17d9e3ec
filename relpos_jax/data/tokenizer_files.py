"""Loads a tokenizer.json, whichever version of the `tokenizers` library wrote it.

We need the library below 1.0, because 1.0 cannot train a tokenizer. That cannot read the files that 1.0 writes, as
runs of the first release and some models have. So such a file is turned back into the older form.
"""

import json
from typing import Any

from relpos_jax import storage
from relpos_jax.errors import RelposError

Json = dict[str, Any]

_BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}


def load(name: str, definition: str | None) -> tuple[str, Any]:
    """The definition, which is read from the file or the hub unless it is given, and the library's tokenizer.

    It is the file's own JSON and not the library's rewriting of it, so an upgrade changes no fingerprint.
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
        parts = json.loads(definition) | {"truncation": None, "padding": None}
        if parts.get("version") == "2.0":
            parts = in_the_older_form(parts)
        return definition, tokenizers.Tokenizer.from_str(json.dumps(parts))
    except Exception as error:  # The libraries raise plain Exceptions.
        raise RelposError(f"data.tokenizer: could not load {name}: {error}") from None


def byte_level_bpe(vocab: dict[str, int], merges: list[list[str]]) -> str:
    """Not the library's own file, whose other fields change with its version, and would change a fingerprint."""
    parts = {"version": "1.0", "added_tokens": [], "pre_tokenizer": _BYTE_LEVEL, "decoder": _BYTE_LEVEL}
    return json.dumps(parts | {"model": {"type": "BPE", "vocab": vocab, "merges": merges}}, sort_keys=True)


def for_transformers(definition: str | None) -> str:
    """Returns a tokenizer.json that transformers reads. With no `definition`, tokens are bytes."""
    if definition is None:  # A printable byte is spelt as itself, and the others as the characters from 256 up.
        others = [i for i in range(256) if i <= 32 or 127 <= i <= 160 or i == 173]
        definition = byte_level_bpe({chr(256 + others.index(i) if i in others else i): i for i in range(256)}, [])
    parts = json.loads(definition) | {"truncation": None, "padding": None}
    return json.dumps(in_the_older_form(parts) if parts.get("version") == "2.0" else parts)


def own_bos(name: str) -> int | None:
    """The token that the tokenizer itself puts before a text, if it puts one."""
    _, tokenizer = load(name, None)
    bare, full = (list(tokenizer.encode("a", add_special_tokens=each).ids) for each in (False, True))
    return full[0] if full[:1] != bare[:1] else None


def in_the_older_form(new: Json) -> Json:
    """Version 2.0 of the file as version 1.0, where the marking of spaces and bytes were pre-tokenizers."""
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
    """A pattern has no syntax, and a `Split` always says what it does with a match."""
    if isinstance(step, list):
        return [_older_step(each) for each in step]
    if not isinstance(step, dict):
        return step
    if isinstance(step.get("Regex"), dict):
        return {"Regex": step["Regex"]["pattern"]}
    defaults = {"behavior": "Isolated", "invert": False} if step.get("type") == "Split" else {}
    return defaults | {key: _older_step(value) for key, value in step.items()}
