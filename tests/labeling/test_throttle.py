import math

from streamer.errors import Pause, Retry
from streamer.labeling.throttle import Throttle


def call(throttle, now, error=None):
    throttle.start(now)
    throttle.end()
    throttle.failed(error, now, now) if error else throttle.answered(now)


def test_a_burst_of_errors_lowers_the_limit_once_and_answers_restore_it():
    throttle = Throttle(10)
    for _ in range(10):
        assert throttle.delay(0) == 0
        throttle.start(0)
    assert throttle.delay(0) == math.inf
    for _ in range(10):
        throttle.end()
        throttle.failed(Retry("rate_limited"), started=0, now=1)
    assert (throttle.limit, throttle.outage) == (7, None)
    for _ in range(20):
        call(throttle, 2)
    assert throttle.limit == 10


def test_probes_back_off_from_2_to_30_seconds_and_one_answer_ends_the_outage():
    throttle, now, waits = Throttle(10), 0, []
    for _ in range(7):
        call(throttle, now, Pause("bad_key"))
        waits.append(throttle.delay(now))
        now += waits[-1]
    assert (waits, throttle.outage) == ([2, 4, 8, 16, 30, 30, 30], "bad_key")
    call(throttle, now)
    assert (throttle.outage, throttle.limit, throttle.delay(now)) == (None, 10, 0)


def test_lasting_errors_are_an_outage_whose_probes_honour_the_hint():
    throttle = Throttle(10)
    for now in range(5):
        assert not throttle.outage
        call(throttle, now, Retry("server_error", wait_seconds=9))
    assert (throttle.outage, throttle.delay(4)) == ("server_error", 9)


def test_one_long_hint_is_an_outage():
    throttle = Throttle(10)
    call(throttle, 0, Retry("rate_limited", wait_seconds=600))
    assert (throttle.outage, throttle.delay(0)) == ("rate_limited", 600)
