"""The corpora that can be had by name."""

import contextlib
import hashlib
import zipfile
from pathlib import Path
from typing import NamedTuple

from relpos_jax import locks, storage
from relpos_jax.errors import RelposError


class Download(NamedTuple):
    """`checksum` is that of the file after any unzipping."""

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
    """Returns the checked file of a named corpus, which is downloaded unless it is already in the cache."""
    url, algorithm, checksum = DOWNLOADS[name]
    path = storage.cache_folder("downloads") / name
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), path.open("rb") as file:
        if hashlib.file_digest(file, algorithm).hexdigest() == checksum:
            return path
    import pooch  # It brings `requests`, which a run on local text has no use for.

    path = storage.writable_cache_folder("downloads") / name

    def download_and_unzip(url: str, draft: str, _: object) -> None:
        pooch.HTTPDownloader(progressbar=True, timeout=60)(url, draft, None)
        if url.endswith(".zip"):
            with zipfile.ZipFile(draft) as archive:
                unzipped = archive.read(name)
            Path(draft).write_bytes(unzipped)

    with locks.lock(f"{path}.lock"):
        try:
            pooch.retrieve(url, f"{algorithm}:{checksum}", name, path.parent, downloader=download_and_unzip)
        except (OSError, ValueError, KeyError, zipfile.BadZipFile) as error:
            cause = str(error).rstrip(".")
            raise RelposError(
                f"Could not get {name} from {url}: {cause}. You can put the unzipped file at {path} yourself. "
                f"The right one has the {algorithm} checksum {checksum}."
            ) from None
    return path
