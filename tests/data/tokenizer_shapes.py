"""These tiny tokenizers are in the shapes of real ones."""

MARK = "\N{LOWER ONE EIGHTH BLOCK}"
SPECIAL = ["<unk>", "<s>", "</s>"]


def _bpe(alphabet, space, **options):
    merges = [[space, "c"], ["a", "t"]]
    tokens = [*SPECIAL, *alphabet, *map("".join, merges)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {
        "version": "1.0",
        "added_tokens": [{"id": i, "content": each, "special": True, **flags} for i, each in enumerate(SPECIAL)],
        "model": {"type": "BPE", "vocab": {each: i for i, each in enumerate(tokens)}, "merges": merges, **options},
    }


def _replace(old, new):
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _metaspace(scheme, split):
    return {"type": "Metaspace", "replacement": MARK, "prepend_scheme": scheme, "split": split}


def _byte_level(prefix=False, regex=True):
    return {"type": "ByteLevel", "add_prefix_space": prefix, "trim_offsets": True, "use_regex": regex}


_STRIP = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
_PIECES = _bpe([*(f"<0x{i:02X}>" for i in range(256)), MARK, *"cat"], MARK, unk_token="<unk>", byte_fallback=True) | {
    "decoder": {
        "type": "Sequence",
        "decoders": [_replace(MARK, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, _STRIP],
    }
}

# A byte stands for itself if it is printable, and otherwise for a character from 256 up.
_BYTE_CHARACTERS = [*range(33, 127), *range(161, 173), *range(174, 256 + 68)]
_BYTES = _bpe(map(chr, _BYTE_CHARACTERS), chr(256 + 32)) | {"decoder": _byte_level()}
_WORDS = {"type": "Split", "pattern": {"Regex": r" ?\p{L}+|\s+"}, "behavior": "Isolated", "invert": False}

SHAPES = {
    "prepend": _PIECES
    | {"normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": MARK}, _replace(" ", MARK)]}},
    "metaspace first": _PIECES | {"pre_tokenizer": _metaspace("first", split=False)},
    "metaspace always": _PIECES | {"pre_tokenizer": _metaspace("always", split=True)},
    "byte level": _BYTES | {"pre_tokenizer": _byte_level()},
    "prefix space": _BYTES | {"pre_tokenizer": _byte_level(prefix=True)},
    "own pattern": _BYTES
    | {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [_WORDS, _byte_level(regex=False)]}},
}
