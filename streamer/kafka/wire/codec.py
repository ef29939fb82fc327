"""Reads a record in whichever format it has, and writes decisions in the configured one. Any thread may use it."""

from typing import TYPE_CHECKING, Any

from streamer.errors import Reject, Stop
from streamer.records.damage import decode_tolerantly, within_limits
from streamer.records.decisions import Decision
from streamer.records.parsing import check_size
from streamer.settings.sections import RegistrySettings

if TYPE_CHECKING:
    from streamer.kafka.wire.registry import Registry

_NO_REGISTRY = "it is in a Schema Registry's wire format, and registry.url is not set"


def is_framed(raw: bytes | None) -> bool:
    """A zero byte and a schema's id. No JSON in UTF-8 starts so."""
    return bool(raw and raw[0] == 0 and len(raw) >= 5)


class Codec:
    def __init__(self, settings: RegistrySettings, decisions_topic: str) -> None:
        self.registry: Registry | None = None
        self._writes_json = settings.output_format == "json"
        if settings.url:
            from streamer.kafka.wire import registry  # it takes a second to import

            self.registry = registry.Registry(settings, decisions_topic)

    def fields(self, raw: bytes | None, topic: str | None = None) -> dict[str, Any]:
        """Return the fields of a record's value. The topic tells the registry where to look for the schema.

        The limits on size and nesting hold before decoding and after. Text that was not UTF-8 is kept as
        `records.damage` describes. Raises Reject, or RegistryDown.
        """
        if not (raw and is_framed(raw)):
            return decode_tolerantly(raw)
        return within_limits(self._read_framed(raw, topic and f"{topic}-value"))

    def key(self, raw: bytes, topic: str) -> Any:
        """Return a key that is in the wire format. It need not be an object. Raises Reject, or RegistryDown."""
        return within_limits({"key": self._read_framed(raw, f"{topic}-key")})["key"]

    def format_of(self, raw: bytes | None, topic: str) -> str:
        return self.registry.format_of(raw, f"{topic}-value") if raw and self.registry and is_framed(raw) else "JSON"

    def read_decision(self, raw: bytes) -> Decision:
        """Raises ValueError or Reject for a record that is none."""
        if not is_framed(raw):
            return Decision.model_validate_json(raw)
        if not self.registry:
            raise Stop(f"cannot read a labelled event: {_NO_REGISTRY}.")
        return self.registry.read_decision(raw)

    def write_decision(self, decision: Decision) -> bytes:
        return decision.to_json() if self._writes_json or not self.registry else self.registry.write_decision(decision)

    def _read_framed(self, raw: bytes, subject: str | None) -> Any:
        if not self.registry:
            raise Reject("invalid", _NO_REGISTRY)
        check_size(raw)
        return self.registry.read(raw, subject)
