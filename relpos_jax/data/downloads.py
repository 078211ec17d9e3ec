"""Downloads the corpora that can be had by name."""

import hashlib
import zipfile
from pathlib import Path
from typing import NamedTuple

from relpos_jax.data import cached
from relpos_jax.errors import DamagedError, RelposError


class Download(NamedTuple):
    """Says where a corpus is. `checksum` is that of its file after any unzipping."""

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

    def checked(path: Path) -> Path:
        with path.open("rb") as file:
            if hashlib.file_digest(file, algorithm).hexdigest() != checksum:
                raise DamagedError(f"{path} fails its checksum.")
        return path

    def download(path: Path) -> None:
        import pooch  # It brings `requests`, which a run on local text has no use for.

        def download_and_unzip(url: str, draft: str, _: object) -> None:
            pooch.HTTPDownloader(progressbar=True, timeout=60)(url, draft, None)
            if url.endswith(".zip"):
                Path(draft).write_bytes(zipfile.Path(draft, name).read_bytes())

        try:
            pooch.retrieve(url, f"{algorithm}:{checksum}", name, path.parent, downloader=download_and_unzip)
        except (OSError, ValueError, zipfile.BadZipFile) as error:
            raise RelposError(
                f"Could not get {name} from {url}: {str(error).rstrip('.')}. You can put the unzipped file at {path} "
                f"yourself. The right one has the {algorithm} checksum {checksum}."
            ) from None

    return cached.read_or_make("downloads", name, checked, download)
