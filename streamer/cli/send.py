"""`streamer send events` and `streamer send labels`"""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from streamer.cli.common import Config, print_bytes, printable, start, stderr, warn
from streamer.cli.file_options import FileOptions, takes_file_options
from streamer.errors import Reject, Stop, counted
from streamer.files.cells import Input, Unlabelled
from streamer.files.judged import Disputes
from streamer.files.table import REVIEW_COLUMN, Table
from streamer.kafka.sender import Sender
from streamer.kafka.topics import Topics
from streamer.records.events import Event, ExpertLabel
from streamer.records.parsing import encode
from streamer.settings import Settings

app = typer.Typer(help="Produce a CSV, TSV, Excel, JSON or Parquet file to an input topic.", no_args_is_help=True)

File = Annotated[Path, typer.Argument(exists=True, dir_okay=False)]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the records as JSON Lines, and send nothing.")]


@app.command()
@takes_file_options(without=("label_value", "date_format"))
def events(
    file: File,
    *,
    file_options: FileOptions,
    dry_run: DryRun = False,
    config: Config = None,
) -> None:
    """Send query-ad pairs to be labelled."""
    settings = start(config)
    if settings.input.fields and not dry_run:
        raise Stop("input.fields is set, so the worker expects your topic's own shape, which `send` does not write.")
    _send(Event, Table(file, file_options.layout(settings)), settings, dry_run)


@app.command()
@takes_file_options()
def labels(
    file: File,
    *,
    file_options: FileOptions,
    id_only: Annotated[
        bool, typer.Option("--id-only", help="Leave out the pairs: take them from the decisions.")
    ] = False,
    dry_run: DryRun = False,
    config: Config = None,
) -> None:
    """Send expert labels. Rows with a query and an ad join the pool even if they were never events."""
    settings = start(config)
    layout = file_options.layout(settings)
    _send(ExpertLabel, Table(file, layout), settings, dry_run, {"query", "ad"} if id_only else set())


def _send(kind: type[Input], table: Table, settings: Settings, dry_run: bool, without: set[str] | None = None) -> None:
    sender = None
    if not dry_run:
        topics = Topics(settings)
        topic = topics.events if kind is Event else topics.labels
        topics.ensure(topic)
        sender = Sender(topics.kafka, topic.name)
    counts: Counter[str] = Counter()
    disputes = Disputes()
    columns = TextColumn("Sending"), BarColumn(), TextColumn("{task.completed:,.0f} rows"), TimeElapsedColumn()
    with Progress(*columns, console=stderr, transient=True, disable=dry_run or not stderr.is_terminal) as bar:
        for line, record in bar.track(table.records(kind), total=table.estimate_rows()):
            if isinstance(record, Unlabelled) and (table.is_review_sheet or table.layout.has_judges):
                counts["blank"] += 1
                continue
            if isinstance(record, Reject):
                counts["bad"] += 1
                stderr.print(printable(f"{table.path}:{line}: {record}"))
                continue
            counts["good"] += 1
            if isinstance(record, ExpertLabel):
                counts["undated"] += not (record.labeled_at or table.is_review_sheet)
                disputes.add(record.event_id, record)
            if sender:
                sender.send(record.event_id, encode(record, without))
            else:
                print_bytes(encode(record, without))
        if sender:
            sender.flush()
    warn(disputes.notes(settings.labels.resolve))
    _report(counts, table, f"Sent {counts['good']:,} to {topic.name}" if sender else f"Read {counts['good']:,} rows")


def _report(counts: Counter[str], table: Table, summary: str) -> None:
    stderr.print(f"{summary}.")
    warn(table.notes)
    if counts["blank"]:
        stderr.print(f"Passed over {counted(counts['blank'], 'row')} with no label.")
    if ignored := sorted(table.ignored_columns - {REVIEW_COLUMN}):
        stderr.print(printable(f"Ignored columns: {', '.join(ignored[:20])}. Use one with --column FIELD=COLUMN."))
    if counts["undated"]:
        stderr.print(
            f"warning: {counts['undated']:,} undated rows (no labeled_at) count as labelled now, so they override "
            "earlier corrections and retractions of the same events.",
            style="yellow",
        )
    if counts["bad"]:
        raise Stop(f"did not send {counted(counts['bad'], 'bad row')}, listed above. Fix and send only those.")
    if not counts["good"] and not counts["blank"]:
        raise Stop(f"{table.path} has no rows.")
