"""Scores any sequences of tokens, each alone, with a few compiled programs."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from relpos_jax.arrays import Variables, ceil_div
from relpos_jax.errors import RelposError
from relpos_jax.model.architectures import LanguageModel, adapted
from relpos_jax.model.input_checks import check_ids
from relpos_jax.model.loss import Readout, TokenLosses

# Tokens in a call of the body, and of the head.
_ON_A_CPU, _ON_AN_ACCELERATOR = 2048, 32_768
_SCORED_AT_ONCE = 128
_PACKED_WIDTH = 512


class Request(NamedTuple):
    """`targets` follow the last few of `inputs`."""

    inputs: tuple[int, ...]
    targets: tuple[int, ...]


def padded_length(length: int) -> int:
    """The next of 32, 48, 64, 96, 128, ..., so that few lengths are compiled."""
    power = max(1 << (length - 1).bit_length(), 32)
    return power * 3 // 4 if length <= power * 3 // 4 and power > 32 else power


class Likelihoods:
    """Short sequences share a row as documents, where the model allows. Only the targets get logits."""

    def __init__(self, model: Any, variables: Variables, most_positions: int | None) -> None:
        config = dataclasses.replace(model.config, memory_length=0)
        if not config.is_relative and hasattr(config.scheme, "per_document"):
            config = dataclasses.replace(config, scheme=config.scheme.clone(per_document=True))
        restarts = config.is_relative or config.scheme.restarts_in_each_document()
        self._packs = restarts and config.is_built_in and config.allows_memory
        self._model, self._variables, self._most = adapted(model.clone(config=config)), variables, most_positions

    def losses(self, requests: Sequence[Request]) -> list[TokenLosses]:
        """Requests with the same inputs, as the options of a question may have, share one pass."""
        by_inputs: dict[tuple[int, ...], list[int]] = {}
        for i, request in enumerate(requests):
            check_ids(self._model.config, np.array(request.inputs + request.targets))
            by_inputs.setdefault(request.inputs, []).append(i)
        found: dict[int, TokenLosses] = {}
        for x, ends in self._run(list(by_inputs)):
            own = [(i, end) for inputs, end in ends.items() for i in by_inputs[inputs]]
            places = np.concatenate([np.arange(end - len(requests[i].targets), end) for i, end in own])
            targets = np.array([token for i, _ in own for token in requests[i].targets], np.int32)
            parts = [_losses(self._model, self._variables, x, *each) for each in _in_calls(places, targets)]
            whole = [np.concatenate(each)[: len(places)] for each in zip(*jax.device_get(parts), strict=True)]
            cuts = np.cumsum([len(requests[i].targets) for i, _ in own])[:-1]
            found |= {
                i: TokenLosses(*each) for (i, _), *each in zip(own, *(np.split(y, cuts) for y in whole), strict=True)
            }
        return [found[i] for i in range(len(requests))]

    def next_logits(self, sequences: Sequence[tuple[int, ...]]) -> list[np.ndarray]:
        found: dict[tuple[int, ...], np.ndarray] = {}
        for x, ends in self._run(list(dict.fromkeys(sequences))):
            calls = _in_calls(np.array(list(ends.values())) - 1)
            logits = np.concatenate([_logits(self._model, self._variables, x, *each) for each in calls])
            found |= dict(zip(ends, logits, strict=False))
        return [found[each] for each in sequences]

    def _run(self, sequences: list[tuple[int, ...]]) -> Iterator[tuple[Array, dict[tuple[int, ...], int]]]:
        """The last activations of each batch, with its rows end to end, and where each sequence ends in those."""
        budget = _ON_A_CPU if jax.default_backend() == "cpu" else _ON_AN_ACCELERATOR
        for width, rows in self._rows(sequences).items():
            count = max(min(budget // width, 1 << (len(rows) - 1).bit_length()), 1)
            for first in range(0, len(rows), count):
                tokens, ids, ends = np.zeros(count * width, np.int32), np.full(count * width, -1, np.int32), {}
                for number, row in enumerate(rows[first : first + count]):
                    end = number * width
                    for each in row:
                        start, end = end, end + len(each)
                        tokens[start:end], ids[start:end], ends[each] = each, start, end
                arrays = tokens.reshape(count, width), ids.reshape(count, width)
                yield _activations(self._model, self._variables, *arrays), ends

    def _rows(self, sequences: list[tuple[int, ...]]) -> dict[int, list[list[tuple[int, ...]]]]:
        """By width, and by the length that a scaling follows. A row takes the longest left, and then the shortest."""
        groups: dict[int, list[list[tuple[int, ...]]]] = {}
        config, left = self._model.config, sorted(sequences, key=len)
        if self._most and left and len(left[-1]) > self._most:
            raise RelposError(f"The text needs {len(left[-1]):,} positions, and the scheme has trained {self._most:,}.")
        least, shortest = min(_PACKED_WIDTH, sum(map(len, left))) if self._packs else 0, 0
        while len(left) > shortest:
            row = [left.pop()]
            width = padded_length(max(len(row[0]), least)) if config.allows_memory else len(row[0])
            room = (width := min(width, self._most or width)) - len(row[0])
            while self._packs and len(left) > shortest and len(left[shortest]) <= room:
                row.append(left.pop() if len(left[-1]) <= room else left[(shortest := shortest + 1) - 1])
                room -= len(row[-1])
            groups.setdefault(width, []).append(row)
        return groups


def _in_calls(*arrays: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    count = max(ceil_div(len(arrays[0]), _SCORED_AT_ONCE), 1)
    padded = (np.pad(x, (0, count * _SCORED_AT_ONCE - len(x))).astype(np.int32) for x in arrays)
    return zip(*(x.reshape(count, -1) for x in padded), strict=True)


@functools.partial(jax.jit, static_argnums=0)
def _activations(model: LanguageModel, variables: Variables, tokens: Array, ids: Array) -> Array:
    apply: Any = functools.partial(model.apply, variables, method="forward")
    head, _ = apply(tokens, None, ids)
    return head.x.reshape(tokens.size, -1)


def _head(model: LanguageModel, variables: Variables, x: Array) -> Readout:
    """Only its weights are used, so the compiler drops the pass that finds them."""
    apply: Any = functools.partial(model.apply, variables, method="forward")
    return apply(np.zeros((1, 1), np.int32))[0]._replace(x=x[None])


@functools.partial(jax.jit, static_argnums=0)
def _losses(model: LanguageModel, variables: Variables, x: Array, places: Array, targets: Array) -> TokenLosses:
    return jax.tree.map(lambda each: each[0], _head(model, variables, x[places]).losses(targets[None]))


@functools.partial(jax.jit, static_argnums=0)
def _logits(model: LanguageModel, variables: Variables, x: Array, places: Array) -> Array:
    return _head(model, variables, x[places]).logits()[0]
