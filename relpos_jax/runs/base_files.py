"""Keeps a run's copy of the files that its pretrained base model came with, such as the chat template."""

import contextlib
import json
import logging

from etils import epath

from relpos_jax import options, storage
from relpos_jax.config.schema import BaseModelRecord
from relpos_jax.errors import RelposError
from relpos_jax.pretrained import files

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def keep(run: epath.Path, origin: BaseModelRecord | None) -> None:
    """Copies the base model's files into a run's folder, if they are in reach."""
    with contextlib.suppress(RelposError):
        if origin and (found := _find(origin, run)):
            copy = {"format_version": FORMAT_VERSION, "revision": origin.revision, "files": found}
            storage.write(run / "base_files.json", json.dumps(copy))


def read(origin: BaseModelRecord | None, run: epath.Path | None = None) -> dict[str, str]:
    """Returns each file's text by its name, from the copy in the folder `run` or else from the base model itself."""
    try:
        return _find(origin, run)
    except RelposError as error:
        log.warning("The base model's chat template, special tokens and settings for generation are missing. %s", error)
        return {}


def _find(origin: BaseModelRecord | None, run: epath.Path | None) -> dict[str, str]:
    if origin is None:
        return {}
    if run and (path := run / "base_files.json").exists():
        storage.check_version(copy := storage.read_json(path), FORMAT_VERSION, path)
        if copy.get("revision") == origin.revision and "files" in copy:
            return copy["files"]
    if origin.is_a_run:
        if not (config := storage.resolve(origin.source) / "config.json").exists():
            raise RelposError(f"The run {origin.source} is no longer there.")
        earlier = options.convert(storage.read_json(config).get("origin"), BaseModelRecord | None, "origin")
        return _find(earlier, config.parent)
    model = files.open_files(origin.source, origin.revision)
    if model.revision() != origin.revision:
        raise RelposError(f"{origin.source} has changed since the run started from it.")
    return model.companions()
