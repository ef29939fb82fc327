import random

import pytest
from scipy.integrate import quad

from streamer.errors import Pause, Retry, Throttled
from streamer.llm import breaker as module
from streamer.llm.breaker import CircuitBreaker, Tally


def test_probes_back_off_from_2_to_30_seconds_and_one_answer_ends_the_outage():
    breaker, now, waits = CircuitBreaker(), 0, []
    for _ in range(7):
        breaker.probe_failed(Pause("bad_key"), now, now)
        waits.append(breaker.next_probe - now)
        now += waits[-1]
    assert (waits, breaker.outage.reason) == ([2, 4, 8, 16, 30, 30, 30], "bad_key")
    breaker.answered(now)
    assert breaker.outage is None


def test_lasting_errors_are_an_outage_whose_probes_honour_the_hint():
    breaker = CircuitBreaker()
    for now in range(8):
        assert not breaker.outage
        breaker.probe_failed(Retry("server_error", wait_seconds=9), now, now)
    assert (breaker.outage.reason, breaker.next_probe) == ("server_error", 16)


def test_one_long_hint_is_an_outage():
    breaker = CircuitBreaker()
    breaker.probe_failed(Throttled(600), 0, 0)
    assert (breaker.outage.reason, breaker.next_probe) == ("rate_limited", 600)


@pytest.mark.parametrize(("passed", "failed"), [(14, 0), (40, 17), (100, 2)])
def test_the_tries_needed_are_those_of_the_posterior_by_integration(passed, failed):
    def moment(failures):
        return quad(lambda p: p ** (failed + failures) * (1 - p) ** passed, 0, 1, epsabs=0)[0]

    needed = next(n for n in range(200) if moment(n) / moment(0) < 1e-8)
    assert [Tally(passed, failed).rule_out_chance(n) for n in (needed - 1, needed)] == [False, True]


@pytest.mark.parametrize("rate", [0.3, 0.6, 0.9])
def test_an_innocent_prompt_is_blamed_about_as_rarely_as_stated(monkeypatch, rate):
    monkeypatch.setattr(module, "_CHANCE_OF_A_WRONG_BLAME", 1e-3)  # often enough to count
    rng, blamed = random.Random(0), 0
    for _ in range(10_000):
        failures = failed = 0
        while rng.random() < rate:
            failures += 1
            while rng.random() < rate:
                failed += 1
            if Tally(failures, failed).rule_out_chance(failures):
                blamed += 1
                break
    assert blamed <= 20
