"""Reads and writes provenance.json, which says what made each step of a run."""

import dataclasses
import json
import logging
from typing import Self

from etils import epath

from relpos_jax import runtime, storage
from relpos_jax.config.layering import Settings
from relpos_jax.config.schema import RunConfig
from relpos_jax.errors import DamagedError
from relpos_jax.runs import code

log = logging.getLogger(__name__)

FORMAT_VERSION = 3


@dataclasses.dataclass(frozen=True)
class Stretch:
    """A stretch says what held from `first_step` until the next stretch.

    Attributes:
        settings: The settings that affect the weights, by dotted key.
        code: The digest of this package and its libraries.
        software: The versions, the devices and the backend, unless the run is older than this record.
        model: The digest of the model's traced program, if that was recorded.
    """

    first_step: int
    settings: Settings
    code: str
    software: dict[str, str] | None
    model: str | None = None

    def has_other_code(self, config: RunConfig) -> bool:
        """Returns whether the model traces to another program, where no upgrade or other device can be the cause."""
        then, now = self.software or {}, runtime.describe()
        is_same_device = then.get("devices", "").partition(" x ")[2] == now.pop("devices").partition(" x ")[2]
        is_comparable = self.model is not None and is_same_device and now.items() <= then.items()
        return is_comparable and self.model != code.of_model(config.model, config.train.segment_length)


@dataclasses.dataclass(frozen=True)
class Provenance:
    """`data` says how the corpus was split, with any warnings. `files` are the corpus's, as `Corpus` has them."""

    stretches: list[Stretch]
    data: list[str]
    files: dict[str, list[int]]

    @classmethod
    def read(cls, path: epath.Path) -> Self | None:
        if not path.exists():
            return None
        try:
            stored = storage.read_json(path)
            storage.check_version(stored, FORMAT_VERSION, path)
            stretches = [Stretch(**{key: each[key] for key in each if key != "logits"}) for each in stored["stretches"]]
            return cls(stretches, stored["data"], stored.get("files", {}))
        except (DamagedError, KeyError, TypeError):
            log.warning("%s is damaged, so the run counts as having no record.", path)
            return None

    def write(self, path: epath.Path) -> None:
        storage.write(path, json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=2) + "\n")


def followed_by(stretches: list[Stretch], new: Stretch) -> list[Stretch]:
    """Appends a stretch unless it changes nothing, and drops those whose steps were never saved."""
    kept = [each for each in stretches if each.first_step < new.first_step]
    return kept if kept and dataclasses.replace(kept[-1], first_step=new.first_step) == new else [*kept, new]
