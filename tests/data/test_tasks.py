import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relpos_jax.data.tasks import TASKS, Task


def solve(kind, problem):
    """The answers, from the prompt's text alone."""
    if kind == "recall":
        values = dict(re.findall(r"([A-Z])(\d)", problem))
        return "".join(values[key.upper()] for key in re.findall("[a-z]", problem))
    prompt = problem.partition("=")[0]
    answer = str(sum(map(int, prompt.split("+")))) if kind == "addition" else prompt
    return (answer[::-1] if kind == "reverse" else answer) + "\n"


def problems(batch):
    """Each document's text, and the part of it that is scored."""
    for targets, ids, scored in zip(batch.targets.astype(np.uint8), batch.document_ids, batch.scored, strict=True):
        for i in np.unique(ids[scored]):
            yield targets[ids == i].tobytes().decode(), targets[(ids == i) & scored].tobytes().decode()


@pytest.mark.parametrize("kind", TASKS)
@settings(max_examples=20)
@given(size=st.integers(1, 40), seed=st.integers(0, 99))
def test_an_independent_solver_agrees_with_every_answer(kind, size, seed):
    task = Task(kind, size)
    for batch in (
        task.training_batch(seed, 3, np.arange(4), 4, task.longest(size)),
        task.held_out("test", size, range(4), 3),
    ):
        found = list(problems(batch))
        assert len(found) >= 4 and all(answer == solve(kind, text) for text, answer in found)
        assert (batch.inputs[:, 1:] == batch.targets[:, :-1]).all()


@pytest.mark.parametrize("distance", [1, 2, 7, 50])
def test_recall_asks_once_at_exactly_the_distance(distance):
    for text, _ in problems(Task("recall", 4).held_out("test", distance, range(20))):
        (question,) = re.finditer("[a-z]", text)
        assert question.start() - (text.index(question[0].upper()) + 1) == distance


def test_a_lane_does_not_depend_on_the_host_that_reads_it():
    whole, part = (Task("copy", 5).training_batch(0, 7, lanes, 4, 30) for lanes in (np.arange(4), np.arange(2, 4)))
    assert (whole.targets[2:] == part.targets).all() and (whole.targets[0] != whole.targets[1]).any()
