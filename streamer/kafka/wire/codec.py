"""Reads a record in whichever format it has, and writes decisions in the configured one. Any thread may use it."""

from typing import TYPE_CHECKING, Any

from streamer.errors import Reject, Stop
from streamer.records.decisions import Decision
from streamer.records.parsing import check_size, decode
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

    def fields(self, raw: bytes | None) -> dict[str, Any]:
        """Within the limits on size and nesting, before decoding and after. Raises Reject, or RegistryDown."""
        if not (raw and is_framed(raw)):
            return decode(raw)
        if not self.registry:
            raise Reject("invalid", _NO_REGISTRY)
        check_size(raw)
        return decode(self.registry.as_json(raw))

    def format_of(self, raw: bytes | None) -> str:
        return self.registry.format_of(raw) if raw and self.registry and is_framed(raw) else "JSON"

    def read_decision(self, raw: bytes) -> Decision:
        """Raises ValueError or Reject for a record that is none."""
        if not is_framed(raw):
            return Decision.model_validate_json(raw)
        if not self.registry:
            raise Stop(f"cannot read a labelled event: {_NO_REGISTRY}.")
        return self.registry.read_decision(raw)

    def write_decision(self, decision: Decision) -> bytes:
        return decision.to_json() if self._writes_json or not self.registry else self.registry.write_decision(decision)
