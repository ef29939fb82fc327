"""The options that say how to read a file. Every command that reads one takes them from here."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from streamer.errors import Stop
from streamer.files.layout import Layout
from streamer.settings import Settings

Command = Callable[..., None]


@dataclass(frozen=True)
class FileOptions:
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="FIELD=COLUMN", help="Read a field from a column, by name, number or path. Repeatable."),
    ] = None
    label_value: Annotated[
        list[str] | None,
        typer.Option(metavar="VALUE=LABEL", help="Such as Good=relevant or 0=irrelevant. Repeatable."),
    ] = None
    date_format: Annotated[str | None, typer.Option(help="How labeled_at is written, such as %d/%m/%Y.")] = None
    encoding: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[FILE=]ENCODING", help="Of one text file or of all, such as cp1252.", show_default=Layout.encoding
        ),
    ] = None
    sheet: Annotated[str | None, typer.Option(help="Of a workbook that has several.")] = None

    def layout(self, settings: Settings) -> Layout:
        label_values = {}
        for value, meanings in _mapping("--label-value", self.label_value).items():
            if len(meanings) > 1:
                raise Stop(f"--label-value: '{value}' is given two meanings.")
            label_values[value] = meanings[0]
        columns = _mapping("--column", self.column)
        encodings = self._encodings()
        shared = encodings.pop(None, Layout.encoding)
        own = {path: encoding for path, encoding in encodings.items() if path}
        return Layout(columns, label_values, self.date_format, shared, self.sheet, settings.scale, own)

    def _encodings(self) -> dict[Path | None, str]:
        """Return the encoding of each file that has its own, and under None that of the others."""
        encodings: dict[Path | None, str] = {}
        for name, _, encoding in (given.rpartition("=") for given in self.encoding or ()):
            path = Path(name).expanduser().resolve() if name else None
            if path and not path.exists():
                raise Stop(f"--encoding: there is no file '{name}'. Write FILE=ENCODING.")
            if encodings.setdefault(path, encoding) != encoding:
                raise Stop("--encoding: give it only once, or once for each file, as FILE=ENCODING.")
        return encodings

    def as_arguments(self) -> list[str]:
        """Return the options that were given, as another command would take them."""
        arguments = []
        for name, value in vars(self).items():
            if value != getattr(FileOptions, name):
                values = value if isinstance(value, list) else [value]
                arguments += [f"--{name.replace('_', '-')}={one}" for one in values]
        return arguments


def takes_file_options(*, without: Collection[str] = ()) -> Callable[[Command], Command]:
    """Show typer the fields of FileOptions in place of a command's keyword parameter `file_options`."""
    fields = inspect.signature(FileOptions).parameters.values()
    options = [field.replace(kind=field.KEYWORD_ONLY) for field in fields if field.name not in without]

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_options(**given: Any) -> None:
            file_options = FileOptions(**{option.name: given.pop(option.name) for option in options})
            command(**given, file_options=file_options)

        parameters = []
        for parameter in inspect.signature(command).parameters.values():
            parameters += options if parameter.name == "file_options" else [parameter]
        with_options.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return with_options

    return decorate


def _mapping(option: str, pairs: list[str] | None) -> dict[str, list[str]]:
    mapping = defaultdict(list)
    for left, equals, right in (pair.partition("=") for pair in dict.fromkeys(pairs or ())):
        if not equals:
            raise Stop(f"{option} {left}: write it as NAME=NAME.")
        mapping[left.strip()].append(right.strip())
    return dict(mapping)
