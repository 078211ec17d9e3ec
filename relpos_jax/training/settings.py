"""Settings as nested dictionaries, read from TOML files and from KEY=VALUE texts, and laid over each other."""

import importlib
import json
import os
import sys
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from relpos_jax import options
from relpos_jax.data.decoding import read_text
from relpos_jax.errors import RelposError

Settings = dict[str, Any]


def read(file: str | None, assignments: Iterable[str]) -> Settings:
    """The settings of a TOML file or a run's config.json, then of KEY=VALUE texts. Runs their `imports`."""
    given: Settings = {}
    for assignment in assignments:
        given = _merge_tables(given, _parse(assignment))
    settings = merge({} if file is None else _read_file(Path(file).expanduser()), given)
    for name in options.convert(settings.pop("imports", ()), tuple[str, ...], "imports"):
        _import(name)
    return settings


def merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> Settings:
    """`overrides` laid over `base`. A scheme of another kind replaces the old one with all its options."""
    merged = dict(base)
    for key, new in overrides.items():
        old: Any = merged.get(key)
        if key == "scheme":
            old, new = ({"kind": each} if isinstance(each, str) else each for each in (old, new))
        both = isinstance(old, Mapping) and isinstance(new, Mapping)
        merged[key] = merge(old, new) if both and not _differ_in_kind(old, new) else new
    return merged


def _differ_in_kind(old: Any, new: Any) -> bool:
    return any(tag in old and tag in new and old[tag] != new[tag] for tag in ("kind", "type"))


def _merge_tables(old: Any, new: Any) -> Any:
    if not (isinstance(old, Mapping) and isinstance(new, Mapping)):
        return new
    return {**old, **{key: _merge_tables(old.get(key), value) for key, value in new.items()}}


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Settings:
    """{"a": {"b": 1}} as {"a.b": 1}."""
    flat: Settings = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value}
    return flat


def nest(flat: Mapping[str, Any]) -> Settings:
    """{"a.b": 1} as {"a": {"b": 1}}."""
    nested: Settings = {}
    for key, value in flat.items():
        for part in reversed((f"{key}.kind" if key == "model.scheme" and isinstance(value, str) else key).split(".")):
            value = {part: value}
        nested = _merge_tables(nested, value)
    return nested


def spell(value: Any) -> str:
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value)


def _parse(assignment: str) -> Settings:
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not (key and equals):
        raise RelposError(f"--set takes KEY=VALUE, such as train.steps=100, not {assignment!r}.")
    return nest({key: _parse_value(text)})


def _parse_value(text: str) -> Any:
    try:
        value = tomllib.loads(f"value = {text}")["value"]
        return text if hasattr(value, "isoformat") else value  # A folder may be named like a date.
    except tomllib.TOMLDecodeError as error:
        if text[:1] + text[-1:] == "[]" and not set("[]{}") & set(text[1:-1]):
            return [_parse_value(item.strip()) for item in text[1:-1].split(",")]
        if text.startswith(("[", "{")):
            raise RelposError(f"--set: {text} is not a TOML value: {error}") from None
        return text


def _read_file(path: Path) -> Settings:
    if not path.is_file():
        raise RelposError(f"--config: there is no file {path}.")
    text = "".join(read_text(path, advice="Save it as UTF-8."))
    try:
        if path.suffix != ".json":
            return tomllib.loads(text)
        return {key: value for key, value in dict(json.loads(text)).items() if key not in ("format_version", "corpus")}
    except (ValueError, TypeError) as error:
        raise RelposError(f"{path}: {error}") from None


def _import(name: str) -> None:
    """Imports a user's module by its name, looking in the working folder too, or by its path."""
    path = Path(name).expanduser()
    if name.endswith(".py") and not path.is_file():
        raise RelposError(f"imports: there is no file {name}.")
    folder, module = (path.parent, path.stem) if name.endswith(".py") else (Path(), name)
    sys.path.append(os.path.abspath(folder))
    importlib.invalidate_caches()
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise RelposError(f"imports: could not import {name}: {error}.") from None
    if name.endswith(".py") and not (found.__file__ and path.samefile(found.__file__)):
        raise RelposError(f"imports: {name} has the name of another module, {module}. Rename it.")
