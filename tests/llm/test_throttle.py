from streamer.llm.gate import Throttle


def fill(throttle, **kind):
    started = 0
    while throttle.has_room(**kind):
        throttle.start(retry=kind.get("retry", False))
        started += 1
    return started


def test_a_burst_of_throttling_lowers_the_limit_once_and_answers_restore_it():
    throttle = Throttle(10)
    assert fill(throttle) == 10
    for _ in range(10):
        throttle.end()
        throttle.lower(started=0, now=1)
    assert throttle.limit == 7
    for _ in range(20):
        throttle.answered()
    assert throttle.limit == 10


def test_retries_never_take_every_slot_and_take_few_while_others_wait():
    throttle = Throttle(32)
    assert [fill(throttle, retry=True, others_waiting=True), fill(throttle, retry=True), fill(throttle)] == [4, 20, 8]
