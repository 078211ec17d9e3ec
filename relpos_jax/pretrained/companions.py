"""Writes the files beside a model's weights: its tokenizer, its chat template and its settings for generation.

They are the base model's own, changed only where the run differs from it.
"""

import json
from collections.abc import Mapping
from typing import Any

from relpos_jax.data.ends import Ends
from relpos_jax.data.tokenizers import Tokenizer
from relpos_jax.pretrained.family import Json

# This holds each file's text, by its path in the folder.
Files = Mapping[str, str]

# This class follows tokenizer.json. A family's own class builds its steps afresh, and can give other ids.
_CLASS = "PreTrainedTokenizerFast"
_NOT_CARRIED = ("auto_map", "add_bos_token", "add_eos_token", "tokenizer_file", "vocab_file", "merges_file")


def read(files: Files, name: str) -> Json:
    return json.loads(files.get(name, "{}"))


def of_a_run(tokenizer: Tokenizer, base: Files, length: int) -> dict[str, str]:
    """Returns all that goes beside a run's weights. Its config.json has only the ids of the special tokens."""
    ids = {"bos_token_id": tokenizer.ends.start, "eos_token_id": list(tokenizer.ends.stops) or None}
    settings = {
        "config.json": ids | {"pad_token_id": read(base, "config.json").get("pad_token_id")},
        "generation_config.json": read(base, "generation_config.json") | ids,
    }
    files = {name: text for name, text in base.items() if name.endswith(".jinja")}
    if definition := tokenizer.for_transformers():
        files["tokenizer.json"], config = _tokenizer_for(definition, tokenizer.ends, base)
        config["model_max_length"] = max(config.get("model_max_length") or 0, length)
        settings["tokenizer_config.json"] = config
    return files | {name: json.dumps(each, indent=2) for name, each in settings.items()}


def of_a_tokenizer(tokenizer: Tokenizer) -> dict[str, str]:
    """Returns the files of a tokenizer as it came, with no regard to a run's start and end tokens."""
    return {
        "tokenizer.json": tokenizer.for_transformers() or "",
        "tokenizer_config.json": json.dumps({"tokenizer_class": _CLASS}),
    }


def _tokenizer_for(definition: str, ends: Ends, base: Files) -> tuple[str, Json]:
    """Returns tokenizer.json and the tokenizer's config, with the run's start and end tokens."""
    import tokenizers

    library = tokenizers.Tokenizer.from_str(definition)
    config = _carried_config(base)
    # transformers needs an EOS to pad and to generate. A model that has none gets NUL, which no text holds.
    end = library.encode("\0", add_special_tokens=False).ids[-1:] if ends.end is None else [ends.end]
    ours = {"bos_token": [ends.start], "eos_token": end}
    is_overruled = {"bos_token": ends.starts_prompts, "eos_token": ends.end not in (None, *_stops_of(base))}
    names_all_its_tokens = config.get("tokenizer_class") in (_CLASS, "TokenizersBackend")
    for name, ids in ours.items():
        if ids and (is_overruled[name] or not (name in config or names_all_its_tokens)):
            config[name] = _declared(library, ids[0])

    special = {i: each.content for i, each in library.get_added_tokens_decoder().items() if each.special}
    _put_before_each_text(library, special.get(ends.start) if ends.starts_prompts else None)
    config |= {"tokenizer_class": _CLASS, "model_input_names": ["input_ids", "attention_mask"]}
    # Without this table, transformers adds each named token again as a special one, and so drops newlines in decoding.
    config.setdefault("added_tokens_decoder", {})
    # transformers 4 overwrites the pre-tokenizer's own option with this one.
    config["add_prefix_space"] = getattr(library.pre_tokenizer, "add_prefix_space", False)
    return library.to_str(), config


def _carried_config(base: Files) -> Json:
    config = read(base, "tokenizer_config.json")
    if "added_tokens_decoder" not in config:  # Only then does transformers read the older file.
        older = read(base, "special_tokens_map.json")
        config |= {name: _content(each) for name, each in older.items()}
    if isinstance(config.get("extra_special_tokens"), list):  # transformers 4 takes only a table under this name.
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return {name: value for name, value in config.items() if name not in _NOT_CARRIED}


def _content(token: Any) -> Any:
    if isinstance(token, list):
        return [_content(each) for each in token]
    return token["content"] if isinstance(token, dict) else token


def _stops_of(base: Files) -> list[int | None]:
    found = (read(base, name).get("eos_token_id") for name in ("config.json", "generation_config.json"))
    return [i for each in found for i in (each if isinstance(each, list) else [each])]


def _declared(library: Any, token: int) -> str | None:
    """Returns the name by which a config may refer to `token`, or None if naming it would change a text's ids.

    transformers cuts a named token out of every text, and drops it when decoding unless it is declared as not special.
    The cut is harmless if texts do not spell the token by its name, as with a newline in a byte-level vocabulary.
    """
    import tokenizers

    name = library.id_to_token(token)
    if token not in library.get_added_tokens_decoder():
        if name is None or name == library.decode([token]):
            return None
        library.add_tokens([tokenizers.AddedToken(name, single_word=True, normalized=False)])
    return name


def _put_before_each_text(library: Any, name: str | None) -> None:
    """Makes the special token `name` all that the tokenizer adds to a text."""
    import tokenizers

    names = [] if name is None else [name]
    ids = [library.token_to_id(each) for each in names]
    if library.encode("a").ids != ids + library.encode("a", add_special_tokens=False).ids:
        library.post_processor = tokenizers.processors.TemplateProcessing(
            single=[*names, "$A"], pair=[*names, "$A", "$B:1"], special_tokens=list(zip(names, ids, strict=True))
        )
