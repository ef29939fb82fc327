"""Topics are made safe where that is allowed, and a user's own are never made."""

import ctypes
from concurrent.futures import Future
from pathlib import Path

import confluent_kafka
import pytest
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient

from streamer.errors import Stop
from streamer.kafka.broker_view import Topic
from streamer.kafka.topic_checks import topic_warnings
from streamer.kafka.topics import Topics
from streamer.settings import Settings
from tests.support.broker import LocalBroker
from tests.support.waiting import until

LIBRDKAFKA = next(Path(confluent_kafka.__path__[0] + ".libs").glob("librdkafka*"), None)
OFFSET_FETCH = 9


def beside(cluster, **sections):
    """The topics of another deployment, of which none exists."""
    return Topics(cluster.settings.changed(kafka={"prefix": cluster.prefix + "new."}, **sections))


@pytest.mark.skipif(not LIBRDKAFKA, reason="this wheel keeps librdkafka elsewhere")
@pytest.mark.parametrize("stable", [False, True])
def test_offsets_are_read_just_as_the_coordinator_moves(stable):
    """librdkafka's mock cluster is the only one that can be told when to say so."""
    library = ctypes.CDLL(str(LIBRDKAFKA))
    library.rd_kafka_new.restype = library.rd_kafka_mock_cluster_new.restype = ctypes.c_void_p
    library.rd_kafka_mock_cluster_bootstraps.restype = ctypes.c_char_p
    owner = ctypes.c_void_p(library.rd_kafka_new(0, None, ctypes.create_string_buffer(512), 512))
    mock = ctypes.c_void_p(library.rd_kafka_mock_cluster_new(owner, 1))
    library.rd_kafka_mock_topic_create(mock, b"query-ad-events", 1, 1)
    topics = Topics(Settings(kafka={"bootstrap_servers": library.rd_kafka_mock_cluster_bootstraps(mock).decode()}))
    consumer = topics.kafka.consumer("labelers")
    consumer.commit(offsets=[confluent_kafka.TopicPartition(topics.events.name, 0, 7)], asynchronous=False)
    consumer.close()

    moved = (ctypes.c_int * 1)(KafkaError.NOT_COORDINATOR)
    library.rd_kafka_mock_push_request_errors_array(mock, OFFSET_FETCH, 1, moved)
    assert topics.committed("labelers", topics.events, [0], stable=stable) == {0: 7}
    del topics
    library.rd_kafka_mock_cluster_destroy(mock)
    library.rd_kafka_destroy(owner)


@pytest.mark.parametrize("setting", ["topic", "label_topic"])
def test_a_mistyped_topic_is_named_and_nothing_is_created(cluster, setting):
    topics = beside(cluster, input={setting: cluster.prefix + "new.impresions"})
    with pytest.raises(Stop, match=f"impresions does not exist.*Correct input.{setting},"):
        topics.ensure(*topics.all)
    assert not [name for name in topics.existing() if name.startswith(cluster.prefix + "new.")]


def test_topics_that_a_producer_created_are_set_to_keep_their_records(cluster):
    topics = beside(cluster)
    a_week = {"retention.ms": "604800000", "retention.bytes": "1000000", "compression.type": "lz4"}
    topics.ensure(Topic(topics.labels.name, 1, a_week), Topic(topics.summary.name, 1, a_week))
    checked = cluster.command("check", toy_embedder=True, kafka__prefix=topics.kafka.settings.prefix)
    assert (checked.returncode, checked.stdout.count("leave that to the worker")) == (0, 2)
    assert a_week.items() <= topics.config(topics.labels).items()

    cluster.start("learner", kafka__prefix=topics.kafka.settings.prefix).ready()
    kept = a_week | {"retention.ms": "-1", "retention.bytes": "-1"}
    assert kept.items() <= topics.config(topics.labels).items()
    assert list(topic_warnings(topics, cluster.settings, topics.log)) == []


def test_topics_are_created_where_segments_and_replicas_may_not_be_set(cluster, monkeypatch):
    """MSK Serverless allows only these settings, and would otherwise keep no more than 250 GiB."""
    allowed, create = (
        {"cleanup.policy", "max.message.bytes", "retention.ms", "retention.bytes"},
        AdminClient.create_topics,
    )
    accepted = {}

    def as_msk_serverless(admin, new_topics):
        (new,) = new_topics
        if new.config.keys() <= allowed:
            accepted[new.topic] = new.config
            return create(admin, new_topics)
        refused = Future()
        refused.set_exception(KafkaException(KafkaError(KafkaError.INVALID_CONFIG)))
        return {new.topic: refused}

    monkeypatch.setattr(AdminClient, "create_topics", as_msk_serverless)
    topics = beside(cluster, student={"enabled": True})
    monkeypatch.setattr(topics, "_replication", lambda: (1, {"min.insync.replicas": "2"}))
    topics.ensure(*topics.all)
    assert {topic.name for topic in topics.all} <= topics.existing()
    assert accepted[topics.labels.name] == {"retention.ms": "-1", "retention.bytes": "-1"}
    assert accepted[topics.students.name] == {"cleanup.policy": "compact"}
    assert "max.message.bytes" in accepted[topics.dead_letters.name]


def test_on_three_brokers_a_topic_outlasts_the_loss_of_one(tmp_path):
    with LocalBroker(tmp_path) as first, first.neighbour(2), first.neighbour(3):
        for factor, expected in ((None, (3, "2")), (3, (3, "2")), (2, (2, "1"))):
            given = {"bootstrap_servers": first.address, "prefix": f"{factor}.", "replication_factor": factor}
            topics = Topics(Settings(kafka=given))
            until(lambda topics=topics: all(len(topics.metadata().brokers) == 3 for _ in range(20)))
            topics.ensure(topics.log)
            listed = until(lambda topics=topics: topics.metadata().topics.get(topics.log.name))
            replicas = listed.partitions[0].replicas
            assert (len(replicas), topics.config(topics.log)["min.insync.replicas"]) == expected
