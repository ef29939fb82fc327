import logging

import streamer.kafka.clients  # noqa: F401  It sets up the library's logger.


def test_a_failure_that_every_client_repeats_is_logged_once_for_each_broker(caplog):
    for attempt in range(50):
        for broker in ("a:9092", "b:9092"):
            logging.getLogger("librdkafka").error(
                f"FAIL [streamer#consumer-{attempt}] [thrd:{broker}/bootstrap]: {broker}/bootstrap: "
                f"Connection refused (after {attempt}ms in state CONNECT)"
            )
    assert [("a:9092" in message, "b:9092" in message) for message in caplog.messages] == [(True, False), (False, True)]
