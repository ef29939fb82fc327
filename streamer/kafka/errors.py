"""Kafka's failures, named for the response that they need."""

from confluent_kafka import KafkaError, KafkaException

from streamer.errors import Stop

RequestFailed = KafkaException  # the client's own error, for packages that may not import the client
_DENIED = {
    KafkaError.TOPIC_AUTHORIZATION_FAILED,
    KafkaError.GROUP_AUTHORIZATION_FAILED,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
}


class Reconnect(Exception):
    """These clients can no longer be trusted. Drop their work, and start from what Kafka has committed."""


def stop_if_denied(error: KafkaError, doing: str) -> None:
    if error.code() in _DENIED:
        raise Stop(f"Kafka refused {doing} ({error.name()}). Grant the ACLs that docs/operations.md lists.")


class Redo(Exception):
    """The write did not commit, and may be tried again."""


class TooLarge(Redo):
    def __init__(self, topic: str | None) -> None:
        super().__init__(f"a record is too large for {topic or 'the producer'}")
        self.topic = topic


class RegistryDown(Reconnect):
    """A schema cannot be had for now: the Schema Registry fails, or protoc does. That is never a record's fault."""
