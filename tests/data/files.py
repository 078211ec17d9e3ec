"""Writes sources, and reads what becomes of them."""

import json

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


def write_documents(path, count=200, seed=0, words=6):
    """Writes JSON Lines of short documents, no two alike."""
    rng = np.random.default_rng(seed)
    texts = [" ".join(rng.choice(["to", "be", "or", "not"], words)) + f" {seed}.{i}" for i in range(count)]
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path
