"""Google's and Confluent's Protobuf messages that stand for one value, such as a date or a decimal."""

from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from google.protobuf import duration_pb2, field_mask_pb2, json_format, timestamp_pb2, wrappers_pb2

Fields = dict[str, Any]


def simplified(type_name: str, fields: Fields) -> Any:
    """Return the value that a message stands for. Any other message, or one that is out of range, keeps its fields."""
    convert = _CONVERTERS.get(type_name)
    try:
        return convert(fields) if convert else fields
    except (ValueError, ArithmeticError, LookupError, TypeError, OSError, json_format.Error):
        return fields


def _as_protobufs_json(kind: Any, fields: Fields) -> Any:
    return json_format.MessageToDict(kind(**fields))


def _struct_value(fields: Fields) -> Any:
    if not fields or "null_value" in fields:
        return None
    ((kind, value),) = fields.items()
    return int(value) if kind == "number_value" and value.is_integer() else value


def _date(fields: Fields) -> date:
    return date(fields["year"], fields["month"], fields["day"])


def _time(fields: Fields) -> time:
    return time(fields["hours"], fields["minutes"], fields["seconds"], fields["nanos"] // 1000)


def _date_and_time(fields: Fields) -> str:
    zone: tzinfo | None = None
    if "utc_offset" in fields:
        seconds = str(fields["utc_offset"]).removesuffix("s")  # it is a Duration, so it has become text already
        zone = timezone(timedelta(seconds=float(seconds)))
    elif "time_zone" in fields:
        zone = ZoneInfo(fields["time_zone"]["id"])
    return datetime.combine(_date(fields), _time(fields), zone).isoformat()


def _confluent_decimal(fields: Fields) -> str:
    unscaled = int.from_bytes(fields["value"], signed=True)
    return str(Decimal(f"{unscaled}E{-fields['scale']}"))


def _with_amount(fields: Fields) -> Fields:
    amount = Decimal(fields["units"] * 10**9 + fields["nanos"]) / 10**9
    return fields | {"amount": f"{amount:f}"}


_WRAPPERS = [getattr(wrappers_pb2, name) for name in wrappers_pb2.DESCRIPTOR.message_types_by_name]
_CONVERTERS: dict[str, Callable[[Fields], Any]] = {
    **{
        kind.DESCRIPTOR.full_name: partial(_as_protobufs_json, kind)
        for kind in (timestamp_pb2.Timestamp, duration_pb2.Duration, field_mask_pb2.FieldMask, *_WRAPPERS)
    },
    "google.protobuf.StringValue": lambda fields: fields.get("value", ""),  # its own class takes only UTF-8
    "google.protobuf.Struct": lambda fields: fields["fields"],
    "google.protobuf.ListValue": lambda fields: fields["values"],
    "google.protobuf.Value": _struct_value,
    "google.type.Date": lambda fields: _date(fields).isoformat(),
    "google.type.TimeOfDay": lambda fields: _time(fields).isoformat(),
    "google.type.DateTime": _date_and_time,
    "google.type.Decimal": lambda fields: fields.get("value", "0"),
    "google.type.Money": _with_amount,
    "confluent.type.Decimal": _confluent_decimal,
}
