import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from relpos_jax.study.analysis import conclusion, estimate, holm, outlier, paired_difference


@given(count=st.integers(2, 12), seed=st.integers(0, 999), shift=st.floats(-2, 2))
def test_intervals_and_verdicts_are_scipys(count, seed, shift):
    a, b = np.random.default_rng(seed).normal([[shift], [0]], 1, (2, count))
    one = estimate(dict(enumerate(a)))
    paired = paired_difference(dict(enumerate(a)) | {99: 5.0}, dict(reversed(list(enumerate(b)))))
    for ours, theirs in ((one, stats.ttest_1samp(a, 0)), (paired, stats.ttest_rel(a, b))):
        assert (ours.mean - ours.margin, ours.mean + ours.margin) == pytest.approx(tuple(theirs.confidence_interval()))
        assert (conclusion(ours) == "not separated") == (theirs.pvalue > 0.05)
        assert ours.p_value == pytest.approx(theirs.pvalue)


def test_holms_correction_is_that_of_a_worked_example():
    # 4 x 0.005, 3 x 0.01, 2 x 0.03, and 1 x 0.04 raised to the one before it.
    corrected = holm({"a": 0.01, "b": 0.04, "c": 0.03, "d": 0.005})
    assert corrected == pytest.approx({"a": 0.03, "b": 0.06, "c": 0.06, "d": 0.02})
    assert holm({"a": 0.7, "b": 0.8}) == {"a": 1, "b": 1}


def test_one_seed_separates_nothing():
    assert conclusion(paired_difference({0: 9.0}, {0: 1.0})) == "not separated (one seed)"


def test_a_seed_far_from_the_rest_is_found():
    assert outlier({0: 2.479, 1: 2.854, 2: 2.488}) == 1
    assert outlier({0: 2.479, 1: 2.50, 2: 2.478}) is None
