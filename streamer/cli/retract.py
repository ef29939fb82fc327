"""`streamer retract`"""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Annotated

import typer

from streamer.cli.common import Config, Json, print_json, printable, start, stdout
from streamer.cli.send import Sender, encode
from streamer.errors import Reject, Stop
from streamer.events import ExpertLabel, parse
from streamer.worker.dead_letters import fact
from streamer.worker.topics import Topics

_FORMATS = ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%S", "%Y-%m-%dT%H:%M:%S%z"]


def retract(
    ids: Annotated[list[str] | None, typer.Option("--id", help="An event_id. Repeatable.")] = None,
    source: Annotated[str | None, typer.Option(help="The labels' source.")] = None,
    since: Annotated[
        datetime | None, typer.Option(formats=_FORMATS, metavar="TIME", help="labeled_at from this on; UTC by default.")
    ] = None,
    until: Annotated[
        datetime | None, typer.Option(formats=_FORMATS, metavar="TIME", help="labeled_at before this.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count them, and change nothing.")] = False,
    json: Json = False,
    config: Config = None,
) -> None:
    """Withdraw the expert labels that match every option given, from the pool and from the rewards."""
    if not (ids or source or since or until):
        raise Stop("say which labels to retract, with --id, --source, --since or --until.")
    settings = start(config)
    topics, wanted = Topics(settings), set(ids or ())
    first, last = (moment and moment.replace(tzinfo=moment.tzinfo or UTC) for moment in (since, until))

    def matches(label: ExpertLabel) -> bool:
        assert label.labeled_at
        in_time = (not first or first <= label.labeled_at) and (not last or label.labeled_at < last)
        return in_time and source in (None, label.source) and (not wanted or label.event_id in wanted)

    standing, others = {}, set()
    for label in _in_order(topics):
        standing[label.event_id] = label
        if label.label and not matches(label):
            others.add(label.event_id)
    chosen = [label for label in standing.values() if label.label and matches(label)]
    if not dry_run:
        sender = Sender(topics.kafka, topics.labels.name)
        for label in chosen:
            # Dated as the label was, it outranks that one by its timestamp, and no correction dated later.
            retraction = ExpertLabel(event_id=label.event_id, label=None, labeled_at=label.labeled_at, source="retract")
            sender.send(label.event_id, encode(retraction))
        sender.flush()

    by_source = Counter(label.source or "" for label in chosen)
    overwritten = sorted(others.intersection(label.event_id for label in chosen))
    if json:
        event_ids = sorted(label.event_id for label in chosen)
        facts = {"dry_run": dry_run, "retracted": len(chosen), "by_source": by_source, "event_ids": event_ids}
        print_json({"schema_version": 1, **facts, "had_overwritten": overwritten})
        return
    for name, count in by_source.most_common():
        stdout.print(printable(f"{count:>8,}  {name or '(no source)'}"))
    stdout.print(f"{'Would retract' if dry_run else 'Retracted'} {len(chosen):,} labels.")
    if overwritten:
        stdout.print(
            f"{len(overwritten):,} of them had overwritten another label, which does not come back. --json lists the "
            "events: send those labels again, undated."
        )


def _refused(topics: Topics) -> set[tuple[int, int]]:
    """The places of labels that look valid, and that the learner found ambiguous. None where we may not look."""
    with suppress(Stop), topics.reading(topics.dead_letters, "retract") as reader:
        return {
            (int(fact(letter, "source.partition")), int(fact(letter, "source.offset")))
            for letter in reader.read_to(topics.ends(topics.dead_letters))
            if fact(letter, "reason") == "ambiguous_id"
        }
    return set()


def _in_order(topics: Topics) -> Iterator[ExpertLabel]:
    """Every valid label, dated and without its pair, the winners last."""
    from streamer.learning.join import version_of

    labels, ends, refused = [], topics.ends(topics.labels), _refused(topics)
    with topics.reading(topics.labels, "retract") as reader:
        for record in reader.read_to(ends):
            with suppress(Reject):
                label = parse(ExpertLabel, record.value)
                version = version_of(label, record.timestamp_ms, record.partition, record.offset)
                if (record.partition, record.offset) not in refused:
                    labels.append((version, label.event_id, label.label, label.source))
    for version, event_id, verdict, source in sorted(labels):
        labeled_at = datetime.fromtimestamp(0, UTC) + timedelta(microseconds=version.labeled_at_us)
        yield ExpertLabel(event_id=event_id, label=verdict, source=source, labeled_at=labeled_at)
