"""A stand-in for a Schema Registry that has contexts and serialized Protobuf schemas, as Confluent's does."""

import base64
import json
import random
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

from streamer.errors import Reject
from streamer.kafka.inputs import Inputs
from streamer.kafka.reader import Incoming
from streamer.kafka.wire.codec import Codec
from streamer.settings import Settings

NOT_FOUND = 404, {"error_code": 40403, "message": "not found"}


def split_subject(subject):
    """Return the context, such as `:.team:`, and the name."""
    context, colon, name = subject.rpartition(":")
    return context + colon, name


class FakeRegistry:
    def __init__(self):
        self.url = None
        self.requests = []
        self.subject_must_match = False
        self.serialized_status = 200
        self._schemas = []

    def add(self, text, kind="PROTOBUF", *, subject="theirs-value", number=1, descriptor=None, references=None):
        """Return the start of a record that has this schema."""
        listed = [{"name": name, "subject": other, "version": 1} for name, other in (references or {}).items()]
        schema = {"id": number, "subject": subject, "schemaType": kind, "references": listed}
        self._schemas.append((schema | {"schema": text if isinstance(text, str) else json.dumps(text)}, descriptor))
        return b"\0" + number.to_bytes(4)

    def answer(self, path, query):
        self.requests.append((path, query))
        match path.strip("/").split("/"):
            case "schemas", "ids", number:
                return self._formatted(self._by_id(int(number), query.get("subject")), query.get("format"))
            case "schemas", "ids", number, "subjects":
                found = self._by_id(int(number), query.get("subject"))
                return (200, [schema["subject"] for schema, _ in found]) if found else NOT_FOUND
            case "subjects", subject, "versions", _:
                found = [one for one in self._schemas if one[0]["subject"] == unquote(subject)]
                return self._formatted(found, query.get("format"))
        return NOT_FOUND

    def _by_id(self, number, subject):
        with_id = [one for one in self._schemas if one[0]["id"] == number]
        of_subject = [one for one in with_id if split_subject(one[0]["subject"])[1] == subject]
        if of_subject or (subject and self.subject_must_match):
            return of_subject
        return [one for one in with_id if not split_subject(one[0]["subject"])[0]]

    def _formatted(self, found, form):
        if not found:
            return NOT_FOUND
        schema, descriptor = found[0]
        if form == "serialized":
            status = self.serialized_status if schema["schemaType"] == "PROTOBUF" else 501
            if status != 200:
                return status, {"error_code": status, "message": "no"}
            if descriptor:
                return 200, schema | {"schema": base64.b64encode(descriptor.SerializeToString()).decode()}
        return 200, schema

    def reader(self, **paths):
        """Return the worker's `Inputs` for the topic `theirs`, and its `Codec`."""
        settings = Settings(registry={"url": self.url}, input={"label_topic": "theirs", **paths})
        codec = Codec(settings.registry, "out")
        return Inputs(settings, codec), codec


def incoming(value, topic="theirs", key=None):
    return Incoming(topic, 0, 0, 0, key, value, [])


def outcomes_of_changed_bytes(registry, start, body):
    """Change one byte of the body at a time, and return what became of the records."""
    inputs, _ = registry.reader(fields={"metadata": "@value"})
    chance = random.Random(1)
    outcomes = set()
    for _ in range(500):
        changed = bytearray(body)
        changed[chance.randrange(len(body))] = chance.randrange(256)
        try:
            inputs.event(incoming(start + changed)).to_json()
            outcomes.add("event")
        except Reject as error:
            outcomes.add(error.reason)
    return outcomes


@contextmanager
def fake_registry():
    registry = FakeRegistry()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            address = urlsplit(self.path)
            status, body = registry.answer(address.path, dict(parse_qsl(address.query)))
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        registry.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        yield registry
        server.shutdown()
