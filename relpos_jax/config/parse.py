"""Reads settings from Python, from a TOML or JSON file, and from KEY=VALUE texts."""

import datetime
import importlib
import json
import os
import sys
import tomllib
import types
from collections.abc import Iterable, Mapping
from pathlib import Path

from relpos_jax import legacy, options
from relpos_jax.config.layering import Settings, as_given, combine, merge, nest, settings_of_a_run
from relpos_jax.data.decoding import read_text, without_compression
from relpos_jax.errors import RelposError

# Settings are a mapping, nested or with dotted keys, or the path of a file. "quick" is the package's own study.
SettingsOrPath = Mapping[str, object] | str | os.PathLike[str] | None

MOST_DEPTH = 32
MOST_CHARACTERS = 2**24

_imported: dict[str, bytes] = {}  # The text of each user's module when it last ran, by its file.


def read(source: SettingsOrPath, assignments: Iterable[str] = ()) -> Settings:
    """Returns the settings of `source` with KEY=VALUE texts laid over them, and runs their `imports`."""
    try:
        assigned: Settings = {}
        for assignment in assignments:
            assigned = combine(assigned, _parse(assignment))
        settings = merge(_read_source(source), assigned)
        is_too_deep = _depth(settings) > MOST_DEPTH
    except RecursionError:
        is_too_deep = True
    if is_too_deep:
        raise RelposError(f"The settings are nested too deeply. The limit is {MOST_DEPTH} levels.")
    for name in options.convert(settings.pop("imports", ()), tuple[str, ...], "imports"):
        _import(name)
    return settings


def _depth(value: object) -> int:
    if isinstance(value, Mapping):
        value = list(value.values())
    return 1 + max(map(_depth, value), default=0) if isinstance(value, list) else 0


def is_file(source: SettingsOrPath) -> bool:
    return isinstance(source, str | os.PathLike)


def _read_source(source: SettingsOrPath) -> Settings:
    if source is None:
        return {}
    if isinstance(source, Mapping):
        return nest(as_given(source))
    if not is_file(source):
        raise RelposError(f"settings must be a mapping or the path of a TOML file, not {source!r}.")
    if source == "quick" and not Path("quick").is_file():
        return _read_file(Path(__file__).parents[1] / "study" / "quick.toml")
    return _read_file(Path(source).expanduser())


def _read_file(path: Path) -> Settings:
    if not path.is_file():
        raise RelposError(f"Cannot read the settings: there is no file {path}.")
    text = ""
    for chunk in read_text(path, advice="Save it as UTF-8."):
        if len(text := text + chunk) > MOST_CHARACTERS:
            raise RelposError(f"{path} is too long for settings. The limit is {MOST_CHARACTERS:,} characters.")
    try:
        if not without_compression(path.name).endswith(".json"):
            return nest(tomllib.loads(text))
        stored = dict(json.loads(text))
    except (ValueError, TypeError) as error:
        raise RelposError(f"{path}: {error}") from None
    if "corpus" in stored:
        return settings_of_a_run(legacy.upgraded_config(stored))
    return nest({key: value for key, value in stored.items() if key != "format_version"})


def _parse(assignment: str) -> Settings:
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not (key and equals):
        raise RelposError(f"--set takes KEY=VALUE, such as train.steps=100, not {assignment!r}.")
    return nest({key: _parse_value(text)})


def _parse_value(text: str) -> object:
    """Reads a TOML value, or else takes bare words as text."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError as error:
        inside = text[1:-1]
        if text == f"[{inside}]" and not set("[]{}") & set(inside):
            return [_parse_value(item.strip()) for item in inside.split(",")]
        if text.startswith(("[", "{")):
            raise RelposError(f"--set: {text} is not a TOML value: {error}") from None
        return text
    if isinstance(value, datetime.date | datetime.time):
        return text  # A folder may be named like a date.
    return value


def _import(name: str) -> None:
    """Imports a user's module by its name, looking in the working folder too, or by its path."""
    path = Path(name).expanduser()
    if name.endswith(".py") and not path.is_file():
        raise RelposError(f"imports: there is no file {name}.")
    folder, module = (path.parent, path.stem) if name.endswith(".py") else (Path(), name)
    if os.path.abspath(folder) not in sys.path:
        sys.path.append(os.path.abspath(folder))
    importlib.invalidate_caches()
    try:
        found = importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise RelposError(f"imports: could not import {name}: {error}.") from None
    if name.endswith(".py") and not (found.__file__ and path.samefile(found.__file__)):
        raise RelposError(f"imports: {name} has the name of another module, {module}. Rename it.")
    _run_again_if_edited(found)


def _run_again_if_edited(module: types.ModuleType) -> None:
    """Runs a module again if its file has changed, so that a second call gets what a new process would."""
    file = module.__file__ or ""
    if file.endswith(".py"):
        text = Path(file).read_bytes()
        if _imported.get(file, text) != text:
            exec(compile(text, file, "exec"), vars(module))  # Python's own reload can miss an edit within a second.
        _imported[file] = text
