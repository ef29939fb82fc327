import math

import numpy as np
import pytest

from streamer.student.votes import NAMES, Voters, hashes_of


def test_votes_equal_a_plain_computation_and_leave_out_what_they_are_told_to():
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(20, 2, 3))
    vectors /= np.linalg.norm(vectors, axis=2, keepdims=True)
    sides, ids, queries = rng.uniform(-1, 1, 20), hashes_of(map(str, range(20))), hashes_of("abcd" * 5)
    voters = Voters(ids, queries, vectors.swapaxes(0, 1), sides)
    for own, others in (((ids[:1], None), range(1, 20)), ((None, queries[:1]), [n for n in range(20) if n % 4])):
        weights = [math.exp(10 * (vectors[0, 0] @ vectors[n, 0] - 1)) for n in others]
        votes = dict(zip(NAMES, voters.votes(vectors[:1], *own)[0], strict=True))
        assert votes["same_query_answers"] == pytest.approx(weights @ sides[list(others)] / (sum(weights) + 1))
