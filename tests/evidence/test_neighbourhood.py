import math
from statistics import fmean

import numpy as np
import pytest
from scipy.spatial.distance import cosine

from streamer.evidence.lexical import overlap
from streamer.records.pairs import sign
from tests.support.fakes import ToyEngine, shop


@pytest.mark.parametrize("size", [0, 1, 5, 200])
def test_a_batchs_evidence_equals_that_worked_out_one_neighbour_at_a_time(size):
    pool = shop(size, "pool")
    engine, cases = ToyEngine(pool), [*pool[:3], *shop(20, "new")]  # a member has one neighbour fewer than the others
    for one, plan in zip(cases, engine.plan(cases), strict=True):
        (query, ad), near = plan.question.neighbourhood.vectors.astype(float), {1: [], -1: []}
        for other in (other for other in pool if other != one):
            (theirs, their_ad), pair = engine.embedder.embed([other.event.pair])[0], other.event.pair
            similarity = 1 - cosine(query + ad, theirs + their_ad)
            weight = math.exp(10 * (query @ theirs - 1))
            gaps = query @ ad - theirs @ their_ad, overlap(one.event.pair) - overlap(pair)
            near[sign(other.truth)].append(
                (similarity, sign(other.truth), weight, math.exp(4 * (ad @ their_ad - 1)), *gaps)
            )
        near = {side: sorted(rows)[-16:] for side, rows in near.items()}
        _, signs, weights, ads, cosine_gaps, overlap_gaps = np.array(near[1] + near[-1]).reshape(-1, 6).T
        tops = [fmean(row[0] for row in rows[-3:]) for rows in near.values() if rows]
        expected = {
            "cosine": query @ ad,
            "overlap": overlap(one.event.pair),
            "neighbour_vote": tops[0] - tops[1] if len(tops) == 2 else 0,
            "query_vote": weights @ signs / (weights.sum() + 1),
            "close_vote": weights * ads @ signs / (weights @ ads + 0.1),
            "cosine_gap": weights @ cosine_gaps / (weights.sum() + 0.5),
            "overlap_gap": weights @ overlap_gaps / (weights.sum() + 0.5),
            "query_labels": plan.evidence["query_labels"],
        }
        labels = sum(other.event.query == one.event.query for other in pool if other != one)
        assert bool(plan.evidence["query_labels"]) == bool(labels)
        assert plan.evidence == pytest.approx(expected, abs=1e-4)
