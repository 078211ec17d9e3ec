"""Writing sources, and reading what becomes of them."""

import numpy as np

from relpos_jax.data.config import DataConfig
from relpos_jax.data.dataset import open_dataset


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def load(source, whole=False, **options):
    return open_dataset(DataConfig(source=str(source), **options), whole=whole)


def documents(corpus):
    return {name: [x.tobytes() for x in np.split(s.tokens, s.ends[:-1])] for name, s in corpus.splits.items()}
