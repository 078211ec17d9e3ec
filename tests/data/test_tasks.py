import hashlib
import json
import re
import statistics

import numpy as np
import pytest

import relpos_jax as rp
from relpos_jax.data.config import DataConfig
from relpos_jax.data.dataset import open_dataset
from relpos_jax.data.tasks import TASKS, Task
from relpos_jax.data.tasks.problems import Problem, to_batch
from relpos_jax.legacy import SECOND_RULES, THIRD_RULES
from tests.data.tokenizer_shapes import SHAPES
from tests.helpers import only_quick


def solve(kind, problem):
    """Works out the answers and any end token, from the prompt's text alone."""
    prompt, _, questions = problem.partition("=")
    match kind:
        case "recall":
            values = dict(re.findall(r"([A-Z])(\d)", problem))
            return "".join(values[key.upper()] for key in re.findall("[a-z]", problem)) + "\n"
        case "multi_recall":
            return "".join(prompt[prompt.index(key) + 1] for key in re.findall("[a-z]", questions)) + "\n"
        case "flip_flop":
            writes = [problem.rindex("w", 0, read.start()) for read in re.finditer("r", problem)]
            return "".join(problem[write + 1] for write in writes) + "\n"
        case "lag":
            return "".join(problem[i - 5] if i >= 5 else "-" for i in range(len(problem)))
        case "addition":
            return f"{sum(map(int, prompt.split('+')))}\n"
        case "reverse":
            return prompt[::-1] + "\n"
        case "sort":
            assert len(set(prompt)) == len(prompt)
            return "".join(sorted(prompt)) + "\n"
        case "unique_copy":
            assert len(set(prompt)) == len(prompt)
            return prompt + "\n"
        case "majority" | "binary_majority":
            (commonest,) = statistics.multimode(prompt)
            return commonest + "\n"
        case "copy" | "selective_copy" | "binary_copy":
            return prompt.replace(".", "") + "\n"


def drawn(task, size, count, stagger=1):
    """Returns the first draw for each test problem, one in a row, after fewer than `stagger` tokens of padding."""
    found = [task.problem(np.random.default_rng([2, size, i]), "test", size, i) for i in range(count)]
    start = task.tokenizer.start_token
    padding = Problem(np.array([start]), np.array([start]), np.array([False]))
    rows = [[padding] * (i % stagger) + [each] for i, each in enumerate(found)]
    return to_batch(rows, max(each.length for each in found) + stagger - 1, start)


def problems(batch, encoding="utf-8"):
    """Yields what the model reads of each document, after its first token, and the targets that are scored."""
    for inputs, targets, ids, scored in zip(*batch, strict=True):
        for i in np.unique(ids[scored]):
            read, answers = inputs[ids == i][1:], targets[(ids == i) & scored]
            yield bytes(read.tolist()).decode(encoding), bytes(answers.tolist()).decode(encoding)


@pytest.mark.parametrize("kind", [kind for kind, recipe in TASKS.items() if recipe.version and not recipe.in_haystack])
@pytest.mark.parametrize("size", only_quick([1, 2, 29], [*range(1, 9), *range(11, 42, 3)]))
def test_an_independent_solver_agrees_with_every_answer(kind, size):
    task, seed = Task(kind, size), size
    for batch in (
        task.training_batch(seed, 3, np.arange(4), 4, task.longest_in_training),
        drawn(task, size, 4, 3),
    ):
        found = list(problems(batch, "latin-1"))
        assert len(found) >= 4 and all(answer == solve(kind, text) for text, answer in found)
        assert kind == "lag" or (batch.inputs[:, 1:] == batch.targets[:, :-1]).all()


@pytest.mark.parametrize(
    ("kind", "released"),
    [("copy", "d665af7e6ea1"), ("reverse", "2fe3d28d1670"), ("addition", "074100503a8c"), ("recall", "d437c44e3ca2")],
)
def test_the_first_releases_tasks_keep_their_data(kind, released):
    task = SECOND_RULES.task(Task(kind, 9))
    batches = [task.training_batch(1, step, np.arange(8), 8, 64) for step in (0, 1)]
    batches += [drawn(task, size, 40, 3) for size in (1, 30)]
    data = b"".join(x.tobytes() for batch in batches for x in batch)
    assert hashlib.sha256(data + task.fingerprint.encode()).hexdigest()[:12] == released


@pytest.mark.scale
def test_flip_flop_writes_as_often_as_the_paper_at_24_and_a_tenth_of_that_at_240():
    for size, rate in ((24, 0.1), (240, 0.01)):
        texts = [text for text, _ in problems(drawn(Task("flip_flop", 24), size, 3000))]
        assert np.mean([(text.count("w") - 1) / (size - 1) for text in texts]) == pytest.approx(rate, rel=0.1)


@pytest.mark.parametrize("distance", [1, 2, 7, 50])
def test_recall_asks_once_at_exactly_the_distance(distance):
    for text, _ in problems(drawn(Task("recall", 4), distance, 20)):
        (question,) = re.finditer("[a-z]", text)
        assert question.start() - (text.index(question[0].upper()) + 1) == distance


@pytest.mark.parametrize(("kind", "size"), [("copy", 3), ("addition", 2), ("flip_flop", 8), ("recall", 2)])
def test_training_never_draws_a_problem_that_is_scored(kind, size):
    task = Task(kind, size)
    trained = {text for step in range(40) for text, _ in problems(task.training_batch(0, step, np.arange(8), 8, 64))}
    for split in ("validation", "test"):
        scored = to_batch([[each] for each in task.held_out(split, size, 256)], 64, 10)
        texts = [text for text, _ in problems(scored)]
        assert len(set(texts)) == len(texts) > 64 and not trained & set(texts)


def test_a_size_with_few_problems_scores_each_of_them_once():
    task = Task("binary_copy", 9)
    different = {each.digest for each in task.examples(9, 6000) if each.split == "test"}
    assert sorted(each.digest for each in task.held_out("test", 9, 256)) == sorted(different)


def test_a_size_with_too_few_problems_has_none_to_score():
    assert Task("copy", 4).held_out("test", 1, 256) == Task("copy", 4).held_out("test", 2, 256) == []


@pytest.mark.scale
@pytest.mark.parametrize(("batch_size", "length"), [(1, 33), (1, 64), (16, 33), (16, 64)])
def test_training_has_large_sizes_as_often_as_small_ones_however_tight_its_rows_are(batch_size, length):
    task, rows = Task("lag", 32), np.arange(batch_size)
    batches = [task.training_batch(0, step, rows, batch_size, length) for step in range(3200 // batch_size)]
    sizes = [len(answer) for batch in batches for _, answer in problems(batch)]
    shares = np.histogram(sizes, bins=[1, 9, 17, 25, 33])[0] / len(sizes)
    np.testing.assert_allclose(shares, 0.25, atol=0.02)


def test_a_row_does_not_depend_on_the_host_that_reads_it():
    whole, part = (Task("copy", 5).training_batch(0, 7, rows, 4, 30) for rows in (np.arange(4), np.arange(2, 4)))
    assert (whole.targets[2:] == part.targets).all() and (whole.targets[0] != whole.targets[1]).any()


def test_a_users_answers_alone_are_scored_and_a_newline_does_not_cut_a_problem():
    @rp.register_task("two_answers")
    def two_answers(rng, size):
        return [("é\nfirst?", "ü"), (" second?", "b" * size)]

    batch = drawn(Task("two_answers", 1), 3, 2)
    assert list(problems(batch)) == [("é\nfirst?ü second?bbb", "übbb\n")] * 2


def first_digit(end=""):
    def draw(rng, size):
        digits = "".join(map(str, rng.integers(10, size=size)))
        return digits + "=", digits[0] + end

    rp.register_task("first_digit")(draw)
    return THIRD_RULES.task(Task("first_digit", 6)), Task("first_digit", 6)


def test_the_end_token_is_trained_in_a_new_run_and_scored_in_any_and_moves_no_problem():
    stored, new = first_digit()
    before, now = (list(problems(task.training_batch(0, 0, np.arange(4), 4, 32))) for task in (stored, new))
    assert before == [(text, text[0]) for text, _ in now] and now == [(text, text[0] + "\n") for text, _ in before]
    np.testing.assert_equal(stored.held_out("test", 6, 40), new.held_out("test", 6, 40))
    assert all(each.scored[-2:].all() for each in stored.held_out("test", 6, 40))
    assert stored.fault and not new.fault
    assert stored.fingerprint == new.fingerprint and stored.training_fingerprint != new.training_fingerprint


def test_a_task_whose_batches_stay_the_same_keeps_its_runs():
    for new in (first_digit("\n")[1], Task("copy", 6), Task("lag", 6)):
        stored = THIRD_RULES.task(new)
        assert stored.training_fingerprint == new.training_fingerprint and not stored.fault


@pytest.mark.parametrize("segment_length", [4, 16])
def test_segments_that_cut_an_answer_off_from_its_prompt_are_refused_with_advice_that_works(segment_length):
    def check(memory_length, segment_length, segments, **model):
        task.check_batches(1, segment_length * segments)
        task.check_segments(
            rp.ModelConfig(scheme=rp.ALiBi(), memory_length=memory_length, **model), segment_length, segments
        )

    task = Task("copy", 5)
    for too_short in (0, 10):
        advice = f"segments_per_step = 1 and train.segment_length = {max(segment_length, 12)}, or .*length = 11"
        with pytest.raises(rp.RelposError, match=advice):
            check(too_short, segment_length, 4)
    with pytest.raises(rp.RelposError, match="segment_length to at least 12"):
        check(0, 11, 1)
    check(0, 12, 1)
    check(11, segment_length, 4)
    check(3, segment_length, 4, window=4)


def test_a_run_that_began_with_such_segments_goes_on_with_a_warning(warned):
    THIRD_RULES.task(Task("copy", 5)).check_segments(rp.ModelConfig(scheme=rp.ALiBi(), memory_length=0), 4, 4)
    assert "goes on as it began" in warned()


@pytest.mark.parametrize(
    ("draw", "options", "message"),
    [
        (lambda rng, size: "ab", {}, r"task:faulty, at size \d+: It must return two strings"),
        (lambda rng, size: ("a", 1), {}, "must return two strings"),
        (lambda rng, size: ("a", ""), {}, "no answer"),
        (lambda rng, size: ("a", "bc"), {"shows_answers": False}, "no answer longer than one byte"),
        (lambda rng, size: ("a", "b"), {"vocab_size": 98}, "gave the byte 98, but its vocab_size is 98"),
        (lambda rng, size: ("a", "b"[size]), {}, r"task:faulty failed at size \d+, with IndexError"),
        (lambda rng, size: ("a", str(np.random.default_rng().random())), {}, "other problems each time"),
    ],
)
def test_a_faulty_task_is_refused_by_name(draw, options, message):
    rp.register_task("faulty", **options)(draw)
    with pytest.raises(rp.RelposError, match=message):
        _ = Task("faulty", 4).fingerprint


@pytest.mark.parametrize("options", [{"vocab_size": 10}, {"vocab_size": 257}, {"vocab_size": 99, "in_haystack": True}])
def test_a_vocabulary_that_no_task_can_have_is_refused(options):
    with pytest.raises(rp.RelposError, match="vocab_size"):
        rp.register_task("faulty", **options)


@pytest.mark.parametrize("kind", ["sort", "unique_copy"])
def test_a_task_of_symbols_leaves_only_id_0_of_its_vocabulary_free(kind):
    task = Task(kind, 8)
    assert set(task.examples(150, 1)[0].inputs) == set(range(1, task.tokenizer.vocab_size))


@pytest.mark.parametrize("kind", ["copy", "lag"])
def test_another_start_token_changes_the_first_input_and_moves_no_problem_to_another_split(kind):
    usual, primed = (open_dataset(DataConfig(source=f"task:{kind}", task_length=6, prime=x)) for x in (None, 0))
    before, after = (task.training_batch(0, 0, np.arange(4), 4, 64) for task in (usual, primed))
    opens = np.diff(before.document_ids, axis=1, prepend=-1) != 0
    np.testing.assert_array_equal(after.inputs, np.where(opens, 0, before.inputs))
    np.testing.assert_array_equal(after.scored, before.scored)
    np.testing.assert_array_equal(after.targets[after.scored], before.targets[before.scored])
    np.testing.assert_equal(primed.held_out("test", 6, 40), usual.held_out("test", 6, 40))
    assert primed.fingerprint != usual.fingerprint


def test_a_rare_problem_that_fits_no_row_is_not_passed_over():
    rp.register_task("rare")(
        lambda rng, size: ("a" * (99 if rng.random() < 0.002 else rng.integers(9)), "bcdefghi"[rng.integers(8)])
    )
    with pytest.raises(rp.RelposError, match="problems of up to 101 tokens"):
        Task("rare", 1).training_batch(0, 0, np.arange(200), 200, 64)


def test_a_users_task_takes_the_place_of_ours_but_not_of_another_of_theirs(monkeypatch):
    monkeypatch.setitem(TASKS, "sort", TASKS["sort"])
    ours = Task("sort", 4).fingerprint

    @rp.register_task("sort")
    def theirs(rng, size):
        return str(rng.integers(99)), "b"

    assert Task("sort", 4).recipe.draw is theirs and Task("sort", 4).fingerprint != ours
    with pytest.raises(rp.RelposError, match="already a task"):
        rp.register_task("sort")(lambda rng, size: ("a", "b"))


def test_the_number_of_ones_in_a_binary_majority_is_even_over_all_but_a_tie():
    rng = np.random.default_rng(0)
    counts = np.bincount([TASKS["binary_majority"].draw(rng, 4)[0].count(b"1") for _ in range(4000)])
    np.testing.assert_allclose(counts, [1000, 1000, 0, 1000, 1000], rtol=0.1)


@pytest.mark.parametrize("kind", ["sort", "unique_copy"])
def test_a_size_past_the_symbols_is_refused(kind):
    assert Task(kind, 8).longest(150) == 302
    with pytest.raises(rp.RelposError, match="at size 151: It has only 150 different symbols"):
        Task(kind, 8).longest(151)


@pytest.mark.parametrize("shape", [None, *SHAPES])
def test_a_passkey_lies_at_its_depth_in_its_own_splits_text_with_any_tokenizer(tmp_path, shape):
    words = {"train": "cat", "validation": "act", "test": "tact"}
    for split, word in words.items():
        (tmp_path / f"{split}.txt").write_text(f"{word} " * 500)
    (tokenizer := tmp_path / ".tokenizer.json").write_text(json.dumps(SHAPES.get(shape)))
    name = str(tokenizer) if shape else "bytes"
    task = open_dataset(DataConfig(source="task:passkey", haystack=str(tmp_path), tokenizer=name, task_length=300))

    batch = drawn(task, 300, 10)
    assert batch.inputs.shape == (10, 300) and (batch.document_ids == 1).all()
    for row, (targets, scored) in enumerate(zip(batch.targets, batch.scored, strict=True)):
        prompt, answer = (task.tokenizer.decode(targets[part].tolist()) for part in (~scored, scored))
        before, key, after = re.fullmatch(r"(.*)\nThe passkey is (\d{5})\.\n(.*)\nThe passkey is ?", prompt).groups()
        assert answer.strip() == key and "cat" not in prompt and "tact" in prompt
        assert len(before) / len(before + after) == pytest.approx(row % 5 / 4, abs=0.02)
    assert "tact" not in task.tokenizer.decode(task.training_batch(0, 0, np.arange(2), 2, 300).targets[0].tolist())
    with pytest.raises(rp.RelposError, match="needs a length from 46"):
        task.longest(45)


def in_a_haystack(tmp_path, name, draw):
    (tmp_path / "hay.txt").write_text("." * 9000)
    rp.register_task(name, size=40, in_haystack=True)(draw)
    return open_dataset(DataConfig(source=f"task:{name}", haystack=str(tmp_path / "hay.txt"), task_length=40))


def test_a_users_task_is_hidden_in_a_haystack_and_ends_unless_the_model_knows_only_text(tmp_path):
    task = in_a_haystack(tmp_path, "hidden", lambda rng, size: [("a1b2", ""), ("b?", "2"), ("a?", "1")])
    ended = drawn(task, 19, 1)
    assert list(problems(ended)) == [("a1b2........b?2a?1", "21\n")]
    batch = drawn(task.for_a_model_of_text, 18, 5)
    for depth, (targets, scored) in enumerate(zip(batch.targets, batch.scored, strict=True)):
        assert bytes(targets.tolist()).decode() == ".." * depth + "a1b2" + ".." * (4 - depth) + "b?2a?1"
        assert np.flatnonzero(scored).tolist() == [14, 17]


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda rng, size: ("a", "b"), "first pair is what is hidden"),
        (lambda rng, size: [("a" * (1 if size == 40 else size), ""), ("?", "a")], "Its own text takes 23 tokens"),
    ],
)
def test_a_faulty_task_in_a_haystack_is_refused_by_name(tmp_path, draw, message):
    with pytest.raises(rp.RelposError, match=f"task:lost, at size 20: .*{message}"):
        drawn(in_a_haystack(tmp_path, "lost", draw), 20, 1)


def test_a_haystack_needs_answers_that_the_model_reads():
    with pytest.raises(rp.RelposError, match="needs shows_answers=True"):
        rp.register_task("hidden", in_haystack=True, shows_answers=False)
