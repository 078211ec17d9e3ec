"""The corpora that can be had by name."""

import hashlib
import http.client
import shutil
import tempfile
import urllib.request
import zipfile
from pathlib import Path
from typing import NamedTuple

from tqdm.auto import tqdm

from relpos_jax import storage
from relpos_jax.errors import RelposError


class Download(NamedTuple):
    """An address, and the checksum of the file after any unzipping."""

    url: str
    algorithm: str
    checksum: str


DOWNLOADS = {
    "enwik8": Download("https://mattmahoney.net/dc/enwik8.zip", "md5", "a1fa5ffddb56f4953e226637dabbb36a"),
    "text8": Download("https://mattmahoney.net/dc/text8.zip", "md5", "3bea1919949baf155f99411df5fada7e"),
    "tinyshakespeare": Download(
        "https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt",
        "sha256",
        "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed",
    ),
}


def fetch(name: str) -> Path:
    """The checked file of a named corpus, downloaded unless it is already in the cache."""
    download, path = DOWNLOADS[name], storage.cache_folder("downloads") / name
    with storage.lock(f"{path}.lock"):
        if path.exists():
            _verify(path, download, f"{path} (delete it to download it again)")
            return path
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            received = Path(folder, "received")
            try:
                with (
                    urllib.request.urlopen(download.url, timeout=60) as response,
                    tqdm.wrapattr(response, "read", response.length, desc=name, disable=None) as counted,
                    received.open("wb") as file,
                ):
                    shutil.copyfileobj(counted, file)
                if download.url.endswith(".zip"):
                    with zipfile.ZipFile(received) as archive:
                        received = Path(archive.extract(name, folder))
            except (OSError, http.client.HTTPException, zipfile.BadZipFile, KeyError) as error:
                problem = f"Could not get {name} from {download.url}: {error}."
                raise RelposError(f"{problem} You can put the unzipped file at {path} yourself.") from None
            _verify(received, download, download.url)
            received.replace(path)
    return path


def _verify(path: Path, download: Download, origin: str) -> None:
    with path.open("rb") as file:
        found = hashlib.file_digest(file, lambda: hashlib.new(download.algorithm, usedforsecurity=False)).hexdigest()
    if found != download.checksum:
        raise RelposError(f"{origin} has the {download.algorithm} checksum {found}, not {download.checksum}.")
