"""All that a reader needs to run a study again."""

import json
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from relpos_jax.data.config import task_in
from relpos_jax.data.tasks import TASKS
from relpos_jax.errors import printable
from relpos_jax.runs import code
from relpos_jax.runs.settings import Settings
from relpos_jax.schemes.base import is_built_in
from relpos_jax.study.outcome import Outcome

FORMAT_VERSION = 1


class OwnScheme(NamedTuple):
    """A user's scheme. One that was defined in a notebook has no file and no source."""

    kind: str
    file: str | None
    source: str | None


class Rerun(NamedTuple):
    """`settings` is a file that `--config` takes, and its relative paths count from `folder`."""

    settings: str
    folder: str
    schemes: list[OwnScheme]
    tasks_without_a_file: list[str]


def make_rerun(settings: Settings, outcomes: Sequence[Outcome]) -> Rerun:
    schemes = {each.kind: each for outcome in outcomes for each in outcome.variant.config.model.schemes}
    own = [scheme for scheme in schemes.values() if not is_built_in(scheme)]
    configs = [outcome.variant.config for outcome in outcomes]
    names = dict.fromkeys(task_in(source) for each in configs for source in (each.data.source, each.eval.source))
    tasks = {name: _to_import(TASKS[name].module) for name in names if name in TASKS and not TASKS[name].is_built_in}
    files = {each.kind: _to_import(type(each).__module__) for each in own}
    imports = list(dict.fromkeys(filter(None, [*files.values(), *tasks.values()])))
    stored = {"format_version": FORMAT_VERSION, **({"imports": imports} if imports else {}), **settings}
    described = [OwnScheme(each.kind, files[each.kind], code.source(each)) for each in own]
    without_a_file = [name for name, file in tasks.items() if file is None]
    return Rerun(json.dumps(stored, indent=2, default=str) + "\n", printable(os.getcwd()), described, without_a_file)


def _to_import(name: str) -> str | None:
    """A module by name if that is in a package, and otherwise by its file. A script cannot be imported."""
    if name == "__main__":
        return None
    return name if "." in name else getattr(sys.modules.get(name), "__file__", None)
