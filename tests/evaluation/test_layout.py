"""Laws of how rows are laid out in calls. No model runs."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from relpos_jax.data.batch import Batch
from relpos_jax.evaluation.layout import Rows, Tape

LENGTHS = st.lists(st.integers(0, 12), min_size=1, max_size=20).filter(any).map(np.array)


def rows_of(lengths):
    """Each token names its row and its place."""
    return Rows(lengths, lambda rows, places: Batch(100 * rows + places, places, rows, places >= 0), padding=-1)


def every_token(lengths):
    return [100 * row + place for row, length in enumerate(lengths) for place in range(length)]


@given(LENGTHS, st.integers(1, 5), st.booleans())
def test_each_row_lies_whole_in_one_lane_and_is_scored_once(lengths, lanes, packs):
    tape = (Tape.packed if packs else Tape.in_turn)(rows_of(lengths), 12)
    batch = Batch._make(map(np.concatenate, zip(*(call.batch for call in tape.in_lanes(lanes, 12)), strict=True)))
    assert sorted(batch.inputs[batch.scored]) == every_token(lengths) and (batch.inputs[~batch.scored] == -1).all()
    for row in np.flatnonzero(lengths):
        lane, columns = np.nonzero(batch.document_ids == row)
        assert len(set(lane)) == 1 and batch.targets[lane, columns].tolist() == (columns - columns[0]).tolist()


@given(LENGTHS, st.integers(1, 5), st.integers(1, 4), st.integers(0, 6), st.integers(0, 2))
def test_a_stream_scores_each_token_once_after_all_that_can_reach_it(lengths, lanes, unit, reach, sinks):
    tape = Tape.in_turn(rows_of(lengths), unit)
    warm_up = min(sinks + reach, tape.size)
    calls = list(tape.in_streams(lanes, 5, -(-(tape.size - warm_up) // lanes), warm_up, sinks))
    batch = Batch._make(np.concatenate(each, axis=1) for each in zip(*(call.batch for call in calls), strict=True))
    assert sorted(batch.inputs[batch.scored]) == every_token(lengths)
    for lane, column in zip(*np.nonzero(batch.scored), strict=True):
        row, place = divmod(batch.inputs[lane, column], 100)
        seen = batch.targets[lane, : column + 1][batch.document_ids[lane, : column + 1] == row].tolist()
        assert seen[: min(sinks, place)] == list(range(min(sinks, place)))
        assert seen[-min(reach, place) - 1 :] == list(range(max(place - reach, 0), place + 1))
