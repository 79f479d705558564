import numpy as np
import pytest

from msa_jax.parity.measures import choice_gaps, overlap, row_errors

SCORES = np.array([[5.0, 1.0, 1.01, -3.0, np.inf, -np.inf]])  # Block 4 is forced, and block 5 is in the future.


@pytest.mark.parametrize(
    ("ours", "gap"),
    [
        ([0, 1, 4], 0),
        ([0, 2, 4], 0.01),
        ([0, 3, 4], 4),
        ([1, 2, 4], 3.99),
        ([0, 1, 2], np.inf),
        ([0, 5, 4], np.inf),
        ([0, 4, -1], np.inf),
        ([0, 0, 4], np.inf),
        ([0, 9, 4], np.inf),
    ],
)
def test_choice_gaps(ours, gap):
    differs, gaps = choice_gaps(np.array([ours]), np.array([[4, 0, 1]]), SCORES)
    assert (differs[0], gaps[0]) == (gap > 0, pytest.approx(gap))


def test_row_errors_are_relative_and_count_nan_as_infinite():
    theirs = np.array([[3.0, 4.0], [30.0, 40.0], [0.0, 0.0], [3.0, 4.0]])
    np.testing.assert_allclose(
        row_errors(theirs + np.array([[1, 0], [1, 0], [1, 0], [np.nan, 0]]), theirs), [0.2, 0.02, 0.2, np.inf]
    )


def test_overlap():
    assert overlap(np.array([[0, 1], [2, 3]]), np.array([[1, 0], [3, 1]])) == 0.75


def test_a_reference_row_that_is_not_finite_fails_alone():
    theirs = np.array([[3.0, 4.0], [np.nan, 0.0], [np.inf, 0.0]])
    np.testing.assert_array_equal(row_errors(theirs, theirs), [0, np.inf, np.inf])


def test_equal_choices_from_scores_that_are_nan_are_a_fault():
    differs, gaps = choice_gaps(np.array([[0, 1]]), np.array([[0, 1]]), np.array([[1.0, 2.0, np.nan]]))
    assert (differs[0], gaps[0]) == (True, np.inf)
