"""SASL over TLS against a broker that enforces ACLs. The ACLs granted are those in docs/operations.md."""

import subprocess

import pytest
from confluent_kafka.admin import AclBinding, AclOperation, AclPermissionType, ResourcePatternType, ResourceType

from streamer.kafka.local_broker import free_port
from tests.support.broker import LocalBroker
from tests.support.cluster import Cluster, events

PASSWORD = "1e5"  # and not the number that it looks like
ACLS = [
    (ResourceType.TOPIC, "query-ad-events", ["READ"]),
    (ResourceType.TOPIC, "expert-labels", ["READ"]),
    (ResourceType.TOPIC, "labeled-events", ["READ", "WRITE"]),
    (ResourceType.TOPIC, "model-updates", ["READ", "WRITE"]),
    (ResourceType.TOPIC, "dead-letters", ["WRITE"]),
    (ResourceType.TOPIC, "review-requests", ["WRITE"]),
    (ResourceType.GROUP, "streamer-", ["READ"]),
    (ResourceType.TRANSACTIONAL_ID, "streamer-", ["WRITE"]),
]


@pytest.fixture(scope="module")
def secured(tmp_path_factory):
    folder, port, controller = tmp_path_factory.mktemp("secured"), free_port(), free_port()
    request = (
        "openssl req -x509 -newkey rsa:2048 -nodes -days 2 -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*request.split(), "-keyout", "key.pem", "-out", "ca.pem"], cwd=folder, check=True, capture_output=True
    )
    (folder / "store.pem").write_text((folder / "key.pem").read_text() + (folder / "ca.pem").read_text())
    users = f'username="admin" password="admin" user_admin="admin" user_worker="{PASSWORD}"'
    overrides = {
        "listeners": f"SASL_SSL://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}",
        "controller.quorum.voters": f"1@127.0.0.1:{controller}",
        "listener.security.protocol.map": "SASL_SSL:SASL_SSL,CONTROLLER:PLAINTEXT",
        "inter.broker.listener.name": "SASL_SSL",
        "sasl.enabled.mechanisms": "PLAIN",
        "sasl.mechanism.inter.broker.protocol": "PLAIN",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": (
            f"org.apache.kafka.common.security.plain.PlainLoginModule required {users};"
        ),
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": folder / "store.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": folder / "ca.pem",
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:admin;User:ANONYMOUS",
    }
    with LocalBroker(folder, overrides, port) as broker:
        yield (
            broker.address,
            {"security_protocol": "SASL_SSL", "sasl_mechanism": "PLAIN", "ssl_ca_location": folder / "ca.pem"},
        )


def test_the_documented_acls_are_enough_and_failures_name_the_cause_but_no_secret(secured, llm, tmp_path):
    address, tls = secured

    def login(password=PASSWORD, **changes):
        properties = tls | {"sasl_username": "worker", "sasl_password": password} | changes
        return {f"kafka__properties__{name}": value for name, value in properties.items()} | {"log__level": "debug"}

    def grant(acls):
        bindings = [
            AclBinding(
                kind, cluster.prefix + name, ResourcePatternType.PREFIXED, "User:worker", "*", AclOperation[operation],
                AclPermissionType.ALLOW,
            )
            for kind, name, operations in acls
            for operation in operations
        ]  # fmt: skip
        for future in cluster.kafka.admin.create_acls(bindings).values():
            future.result()

    with Cluster(address, llm.url, tmp_path, tls | {"sasl_username": "admin", "sasl_password": "admin"}) as cluster:
        wrong = cluster.command("tail", **login("wrong-secret"))
        assert (wrong.returncode, "cannot log in to Kafka" in wrong.stderr) == (1, True)
        assert "wrong-secret" not in wrong.stderr
        untrusted = cluster.command("tail", **login(ssl_ca_location="probe"))
        assert "certificate" in untrusted.stderr

        hidden = cluster.start(**login())
        assert hidden.exit_code() == 1
        assert f"cannot be created: {cluster.topics.events.name}" in hidden.log

        grant(ACLS[:-1])
        no_transactions = cluster.start(**login())
        assert no_transactions.exit_code() == 1
        assert "TRANSACTIONAL_ID_AUTHORIZATION_FAILED" in no_transactions.log

        grant(ACLS[-1:])
        worker = cluster.start(**login())
        cluster.seed()
        cluster.send_events([*events(5), b"bad"])
        cluster.send_labels([{"event_id": "e1", "label": "relevant"}])
        worker.reaches("model_records", 1, state="rewarded")
        assert (len(cluster.decisions(5)), len(cluster.dead_letters(1))) == (5, 1)
        assert f'"{PASSWORD}"' not in worker.log
