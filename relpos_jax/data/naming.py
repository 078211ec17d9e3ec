"""Reads splits from the names of files and folders, such as wiki.train.tokens or validation/part-1.jsonl."""

import posixpath
import re
from collections.abc import Callable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

from relpos_jax.data.config import SPLITS
from relpos_jax.data.listing import File
from relpos_jax.errors import RelposError

NOTES = re.compile(r"(readme|licen[cs]e|copying|citation|dataset_infos?)(-(mit|apache))?(\.\w+)*", re.IGNORECASE)

# People use these for validation and for test, so one stands for whichever the other names leave.
_HELD_OUT = "held out"
WORDS = {
    **dict.fromkeys(("train", "training", "trainset"), "train"),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev", "devel", "development", "devset"), "validation"),
    **dict.fromkeys(("test", "testing", "testset"), "test"),
    **dict.fromkeys(("eval", "evaluation", "heldout", "holdout"), _HELD_OUT),
}

# These match words run together, as in testdata and newstest. Too many ordinary words start or end with the short ones.
_PART = "(data|set|split|file|text|doc|corpus|sample|example|news|wiki|my|new|full|mini)s?"
_COMPOUNDS = {
    "train": re.compile(rf"({_PART})*train(ing)?({_PART})*"),
    "validation": re.compile(rf"({_PART})*(val|dev)({_PART})*|valid.*|.*valid(ation)?({_PART})*"),
    "test": re.compile(rf"test.*|.*test(ing)?({_PART})*|tst"),
    _HELD_OUT: re.compile(rf"eval.*|.*(eval|h[eo]ldout)({_PART})*|h[eo]ldout.*|unseen({_PART})+"),
}
_ORDINARY = re.compile(
    r"test(ament|at|e[sr]|i[cfm]|os|y).*|(con|pro|at|de)test(ing)?|invalid.*|validity|validators?|evaluators?"
    r"|.*(medi|media|retri|prim|co)eval"
    r"|(la|grea|shor|fas|hot|wet|fit|fat|flat|smar|cu|acu|whi|swee|nea|sof|swif|quie|stric|fain|poli|remo|minu|vas"
    r"|stou|.*gh)test"
)
_ADVICE = 'Name each split\'s files under data.splits, or set data.splits = "hash" to ignore the names.'

Meaning = Callable[[str], str | None]


def split_meant_by(word: str) -> str | None:
    if word in WORDS or _ORDINARY.fullmatch(word):
        return WORDS.get(word)
    return next((split for split, pattern in _COMPOUNDS.items() if pattern.fullmatch(word)), None)


class _Label(NamedTuple):
    """Gives the split that a name stands for. `is_whole_name` tells train.txt from the-great-train-robbery.txt."""

    split: str
    is_whole_name: bool


def without_notes(files: Sequence[File]) -> list[File]:
    """Leaves out any README or licence, unless there is nothing else."""
    return [file for file in files if not NOTES.fullmatch(file.path.name)] or list(files)


def read_names(
    source: str, files: Sequence[File], meaning: Meaning = split_meant_by, needs_a_test: bool = True
) -> list[File]:
    """Returns the files with the splits of their names, or none if no name may mean held-out data. Doubt is refused."""
    # A folder that holds everything, such as test_corpus/, says nothing of any one file.
    common = posixpath.commonpath([posixpath.dirname(name) for file in files for name in file.names] or [""])
    found = {file.name: _label(source, file, len(PurePosixPath(common).parts), meaning) for file in files}
    labels = _settle_held_out({name: label for name, label in found.items() if label})
    named = {label.split for label in labels.values()}
    strays = [name for name in found if name not in labels]

    if named >= set(SPLITS if needs_a_test else SPLITS[:2]) and not strays:
        return [file._replace(split=labels[file.name].split) for file in files]
    if len(named) == 2 and not strays:
        (missing,) = set(SPLITS) - named
        raise RelposError(f"data.source: the files of {source} are named for splits, but none for {missing}. {_ADVICE}")
    outright = {label.split for label in labels.values() if label.is_whole_name}
    if (len(named) > 1 and len(strays) <= len(found) / 2) or (len(outright) > 1 and "train" in outright):
        raise RelposError(
            f"data.source: {source} has files named for splits, but {strays[0]} is for none, or for two. "
            f"Move it away. {_ADVICE}"
        )

    for file in files:
        words = _words("/".join(name.removeprefix(common) for name in file.names))
        if set(map(meaning, words)) - {None, "train"}:
            raise RelposError(
                f"data.source: in {source}, {file.name} is named like held-out data, but the names do not give "
                f"three splits, so it might be trained on. {_ADVICE} To score all of it, set eval.split = all."
            )
    return []


def _label(source: str, file: File, skip: int, meaning: Meaning) -> _Label | None:
    labels = {label.split: label for name in file.names if (label := _label_of_name(name.split("/")[skip:], meaning))}
    if len(labels) > 1:
        raise RelposError(
            f"data.source: in {source}, {' and '.join(file.names[:4])} are one file, named for different splits."
        )
    return next(iter(labels.values()), None)


def _label_of_name(parts: list[str], meaning: Meaning) -> _Label | None:
    """The outermost part that names one split decides, so train/the-acid-test.txt is training data."""
    for part in parts:
        splits = set(filter(None, map(meaning, _words(part))))
        if len(splits) > 1:
            splits.discard(_HELD_OUT)
        if len(splits) == 1:
            stem = [word for word in _words(part.partition(".")[0]) if word != "of"]  # As in train-0-of-2.
            return _Label(splits.pop(), is_whole_name=len(stem) == 1 and meaning(stem[0]) is not None)
    return None


def _words(name: str) -> list[str]:
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return re.findall("[a-z]+", re.sub("(h[eo]ld)[-_ ]out", r"\1out", spaced))


def _settle_held_out(labels: dict[str, _Label]) -> dict[str, _Label]:
    """If validation and test are both named already, a file called eval is left with no split."""
    named = {label.split for label in labels.values()}
    free = [split for split in ("validation", "test") if split not in named]
    settled = {}
    for name, label in labels.items():
        if label.split != _HELD_OUT:
            settled[name] = label
        elif free:
            settled[name] = label._replace(split=free[0])
    return settled
