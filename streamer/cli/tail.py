"""`streamer tail`"""

from itertools import chain, count, islice
from typing import Annotated

import typer
from rich.text import Text

from streamer.cli.common import Config, print_bytes, printable, start, stdout
from streamer.records.decisions import Decision

COLOURS = {"relevant": "green", "irrelevant": "red"}


def tail(
    follow: Annotated[bool, typer.Option(help="Wait for more, or stop at the present end.")] = True,
    from_beginning: Annotated[bool, typer.Option("--from-beginning/--from-now", help="Where to start.")] = True,
    limit: Annotated[int | None, typer.Option("--limit", "-n", min=1, help="Stop after this many.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Whole records; the default in a pipe.")] = False,
    config: Config = None,
) -> None:
    """Print labelled events. It joins no consumer group, and commits nothing."""
    settings = start(config)
    from streamer.kafka.decisions import read_decision
    from streamer.kafka.topics import Topics
    from streamer.kafka.wire.codec import is_framed

    topics = Topics(settings)
    ends = topics.ends(topics.decisions)
    with topics.reading(topics.decisions, "tail", None if from_beginning else ends) as reader:
        records = chain.from_iterable(reader.read(1_000, 0.2) for _ in count()) if follow else reader.read_to(ends)
        for record in islice(records, limit):
            as_json = json or not stdout.is_terminal
            if as_json and not is_framed(record.value):
                print_bytes(record.value or b"")
            elif (decision := read_decision(record, topics.codec)) and as_json:
                print_bytes(decision.to_json())
            elif decision:
                stdout.print(describe(decision), no_wrap=True, overflow="ellipsis")


def describe(decision: Decision) -> Text:
    return Text.assemble(
        (f"{decision.grade or decision.label:<10} {decision.probability:.2f}  ", COLOURS[decision.label]),
        (printable(decision.pair.query), "bold"),
        f"  →  {printable(decision.pair.ad)}",
    )
