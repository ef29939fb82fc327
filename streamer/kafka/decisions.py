"""Reads the records of `labeled-events`."""

import structlog
from pydantic import ValidationError

from streamer.kafka.reader import Incoming
from streamer.records.decisions import Decision

log = structlog.get_logger()


def read_decision(record: Incoming) -> Decision | None:
    try:
        return Decision.model_validate_json(record.value or b"")
    except ValidationError:
        log.warning("passing over a record that is no decision", partition=record.partition, offset=record.offset)
        return None
