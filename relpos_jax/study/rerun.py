"""All that a reader needs to run a study again."""

import json
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from relpos_jax.errors import printable
from relpos_jax.runs import code
from relpos_jax.runs.settings import Settings
from relpos_jax.schemes.base import Scheme, is_built_in
from relpos_jax.study.outcome import Outcome

FORMAT_VERSION = 1


class OwnScheme(NamedTuple):
    """A user's scheme. One that was defined in a notebook has no file and no source."""

    kind: str
    digest: str
    file: str | None
    source: str | None


class Rerun(NamedTuple):
    """`settings` is a file that `--config` takes, and its relative paths count from `folder`."""

    settings: str
    folder: str
    schemes: list[OwnScheme]


def make_rerun(settings: Settings, outcomes: Sequence[Outcome]) -> Rerun:
    schemes = {each.kind: each for outcome in outcomes for each in outcome.variant.config.model.schemes}
    own = [scheme for scheme in schemes.values() if not is_built_in(scheme)]
    imports = list(dict.fromkeys(filter(None, map(_to_import, own))))
    stored = {"format_version": FORMAT_VERSION, **({"imports": imports} if imports else {}), **settings}
    described = [OwnScheme(each.kind, code.digest(each), _to_import(each), code.source(each)) for each in own]
    return Rerun(json.dumps(stored, indent=2, default=str) + "\n", printable(os.getcwd()), described)


def _to_import(scheme: Scheme) -> str | None:
    """Its module by name if that is in a package, and otherwise by its file. A script cannot be imported."""
    name = type(scheme).__module__
    if name == "__main__":
        return None
    return name if "." in name else getattr(sys.modules.get(name), "__file__", None)
