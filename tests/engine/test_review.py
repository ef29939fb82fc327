import random

import numpy as np
import pytest

from streamer.engine.review import Reviewer
from streamer.settings.sections import ReviewSettings


def test_the_budget_goes_to_the_least_sure_and_the_audit_is_uniform():
    reviewer, rng = Reviewer(ReviewSettings(uncertain_per_hour=100, audit_share=0.05)), random.Random(0)
    events = [(second, rng.random()) for second in range(4 * 3_600)]
    chosen = {"uncertain": [], "audit": [], None: []}
    for second, probability in events:
        chosen[reviewer.reason(f"e{second}", probability, second)].append((second, abs(probability - 0.5)))
    times, margins = np.array(chosen["uncertain"]).T
    assert 340 < len(times) <= 400
    assert np.all(times[100:] - times[:-100] >= 3_600)
    assert np.quantile(margins, 0.95) < 0.02
    assert len(chosen["audit"]) == pytest.approx(720, abs=80)
    assert np.mean(chosen["audit"], axis=0)[1] == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    ("budget", "probability", "reason"), [(60, 0.6, "uncertain"), (60, 0.99, None), (0, 0.5, None)]
)
def test_a_quiet_stream(budget, probability, reason):
    assert Reviewer(ReviewSettings(uncertain_per_hour=budget, audit_share=0)).reason("e", probability, 0) == reason
