"""The `streamer` command."""

import io
import sys
from collections.abc import Callable
from importlib import metadata
from typing import Annotated

import typer

from streamer.cli import (
    adapt,
    broker,
    check,
    evaluate,
    explain,
    export,
    label,
    measure,
    migrate,
    redrive,
    retract,
    review,
    run,
    send,
    status,
    tail,
)
from streamer.cli.common import fail
from streamer.cli.demo.command import demo
from streamer.errors import Stop
from streamer.kafka.errors import Reconnect, Redo, RegistryDown, RequestFailed

app = typer.Typer(
    help="Label query-ad pairs with an LLM, from a file or from Kafka, and learn from expert labels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
PANELS: dict[str, list[Callable[..., None]]] = {
    "On files": [evaluate.evaluate, label.label, measure.measure],
    "Run": [demo, broker.broker, check.check, run.run, tail.tail],
    "Operate": [status.status, explain.explain, redrive.redrive, retract.retract],
    "Improve": [review.review, adapt.adapt_encoder, migrate.migrate],
}
for panel, commands in PANELS.items():
    for command in commands:
        app.command(rich_help_panel=panel)(command)
app.add_typer(send.app, name="send", rich_help_panel="Run")
app.add_typer(export.app, name="export", rich_help_panel="Improve")


def _show_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"streamer {metadata.version('streamer')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a terminal may lack the script of a user's text
    try:
        app(prog_name="streamer")
    except Stop as error:
        fail(str(error))
    except RegistryDown as error:
        fail(f"{error}.")
    except (RequestFailed, Reconnect, Redo) as error:
        fail(f"Kafka failed: {error}. Check the broker, and try again.")
