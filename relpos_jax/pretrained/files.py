"""Finds a model's files, in a folder or on the hub."""

import contextlib
import fnmatch
import functools
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

from relpos_jax import storage
from relpos_jax.errors import RelposError

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"

_COMPANIONS = (
    "config.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
)
_MORE_TEMPLATES = "additional_chat_templates/*.jinja"


def is_hub_name(name: str) -> bool:
    """Returns whether `name` is like "EleutherAI/pythia-70m", perhaps with "@revision", and is no local path."""
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?(@\S+)?", name)) and not Path(name).exists()


class Folder:
    def __init__(self, name: str) -> None:
        self.name = name

    def find(self, file: str) -> Path | None:
        path = Path(self.name).expanduser().absolute() / file
        return path if path.is_file() else None

    def require(self, file: str) -> Path:
        path = self.find(file)
        if path is None:
            raise RelposError(f"{self.name} has no {file}.")
        return path

    def weights(self) -> list[Path]:
        if whole := self.find(_WEIGHTS):
            return [whole]
        index = self.find(_INDEX)
        if index is None:
            raise RelposError(f"{self.name} has no {_WEIGHTS} or {_INDEX}. PyTorch's .bin files are not read.")
        return self._shards(index)

    def _shards(self, index: Path) -> list[Path]:
        shards = storage.read_json(index).get("weight_map")
        if not isinstance(shards, dict):
            raise RelposError(f"{index} has no weight_map.")
        return [self.require(shard) for shard in sorted(set(map(str, shards.values())))]

    def tokenizer(self) -> str | None:
        """Names the model's tokenizer as `data.tokenizer` takes it."""
        path = self.find("tokenizer.json")
        return str(path) if path else None

    def companions(self) -> dict[str, str]:
        """Returns the text of each file that says how the model is prompted and sampled from, by its name."""
        folder = self.require("config.json").parent
        paths = [path for pattern in (*_COMPANIONS, _MORE_TEMPLATES) for path in sorted(folder.glob(pattern))]
        for path in paths:
            if path.suffix == ".json":
                storage.read_json(path)  # This refuses a damaged file by its name.
        return {path.relative_to(folder).as_posix(): path.read_text("utf-8") for path in paths}

    def revision(self) -> str:
        stats = {path: path.stat() for path in [self.require("config.json"), *self.weights()]}
        digests = [_digest(path, (x.st_ino, x.st_size, x.st_mtime_ns, x.st_ctime_ns)) for path, x in stats.items()]
        return f"sha256-{storage.digest(digests)[:16]}"


@functools.cache
def _digest(path: Path, stamp: tuple[int, ...]) -> str:
    """A job opens its base model several times, and hashes each file once."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Hub(Folder):
    """Reads one commit of a repository, so that an update in the middle of a download changes nothing."""

    def __init__(self, name: str, revision: str | None) -> None:
        import huggingface_hub

        super().__init__(name)
        self._hub = huggingface_hub
        self._repository, _, wanted = name.partition("@")
        self._revision = revision or wanted or None
        self._revision = self.require("config.json").parent.name  # The cache names a folder after its commit.

    def find(self, file: str) -> Path | None:
        try:
            return Path(self._hub.hf_hub_download(self._repository, file, revision=self._revision))
        except Exception as error:  # Its errors are of several libraries, which change with its version.
            if isinstance(error, self._hub.errors.RemoteEntryNotFoundError) or self._is_known_to_be_absent(file):
                return None
            cause = " ".join(str(error).split())[:300]
            raise RelposError(
                f"{self.name} is no folder here, and its {file} could not be had from the Hugging Face hub. "
                f"Check the name, the network and, for a gated model, your token. ({cause})"
            ) from None

    def weights(self) -> list[Path]:
        """With no network, the cache cannot say that a model has no single file. But it may have the index."""
        index = self._hub.try_to_load_from_cache(self._repository, _INDEX, revision=self._revision)
        return self._shards(Path(index)) if isinstance(index, str) else super().weights()

    def _is_known_to_be_absent(self, file: str) -> bool:
        """With no network, the cache still remembers what the hub once denied having."""
        with contextlib.suppress(ValueError):
            return (
                self._hub.try_to_load_from_cache(self._repository, file, revision=self._revision)
                is self._hub._CACHED_NO_EXIST
            )
        return False

    def tokenizer(self) -> str | None:
        return f"{self._repository}@{self._revision}" if self.find("tokenizer.json") else None

    def companions(self) -> dict[str, str]:
        """With no network, a cache that has the tokenizer's config is taken to have all that lay beside it."""
        self.find("tokenizer_config.json")
        names: Sequence[str] = _COMPANIONS
        with contextlib.suppress(Exception):  # Its errors are of several libraries.
            listed = _listed(self._repository, self._revision)
            names = [name for each in (*_COMPANIONS, _MORE_TEMPLATES) for name in fnmatch.filter(listed, each)]
        for name in names:
            with contextlib.suppress(RelposError):
                self.find(name)
        return super().companions()

    def revision(self) -> str:
        return str(self._revision)


@functools.cache
def _listed(repository: str, commit: str) -> list[str]:
    import huggingface_hub

    return huggingface_hub.list_repo_files(repository, revision=commit)


def open_files(name: str, revision: str | None) -> Folder:
    return Hub(name, revision) if is_hub_name(name) else Folder(name)
