"""Several judges' labels for one pair: the label that they come to, and how far they agree."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

from streamer.errors import counted
from streamer.records.pairs import Label
from streamer.records.scale import Scale

Resolve = Literal["majority", "latest", "vote"]
T = TypeVar("T")

_PREFIX = "judge "
_MOST_LISTED = 50


class Said(Protocol):
    @property
    def label(self) -> Label | None: ...
    @property
    def grade(self) -> str | None: ...
    @property
    def reason(self) -> str | None: ...
    @property
    def source(self) -> str | None: ...


class Vote(NamedTuple):
    label: Label | None = None
    grade: str | None = None
    reason: str | None = None
    source: str | None = None


def under(scale: Scale, said: Said) -> Vote:
    """A grade outranks the label that it had when it was given. One that this scale lacks leaves that label."""
    if not said.label:
        return Vote(source=said.source)
    grade = scale.find(said.grade)
    if not grade and len(only := scale.on(said.label)) == 1:
        (grade,) = only
    return Vote(scale.side(grade) if grade else said.label, grade, said.reason, said.source)


def resolve(labels: Sequence[Said], rule: Resolve, scale: Scale) -> Vote:
    """Make one label of each judge's, which come oldest first.

    Under `majority`, the latest judge breaks a tie. Under `vote`, a tie on the side gives no label, and one on the
    grade gives no grade.
    """
    votes = [under(scale, said) for said in labels]
    if rule == "latest" or len(votes) < 2:
        return votes[-1] if votes else Vote()
    side = _commonest([vote.label for vote in reversed(votes)], rule)
    if not side:
        return Vote()
    agreeing = [vote for vote in reversed(votes) if vote.label == side]
    grade = _commonest([vote.grade for vote in agreeing if vote.grade], rule)
    reason = next(
        (vote.reason for vote in agreeing if vote.reason and (not grade or vote.grade in (grade, None))), None
    )
    return Vote(side, grade, reason, agreeing[0].source)


def _commonest(latest_first: Sequence[T], rule: Resolve) -> T | None:
    ranked = Counter(latest_first).most_common(2)  # equal counts stay in the order given
    is_tied = len(ranked) == 2 and ranked[0][1] == ranked[1][1]
    return None if not ranked or (is_tied and rule == "vote") else ranked[0][0]


def agreement_tallies(votes: Sequence[Vote], model: Label | None) -> Iterator[tuple[str, int]]:
    """What one pair adds to the counts behind `agreement`."""
    sides = Counter(vote.label for vote in votes)
    for vote in votes:
        counts = {"labels": 1, "others": len(votes) - 1, "others_agree": sides[vote.label] - 1}
        counts |= {"model": 1, "model_agrees": int(model == vote.label)} if model else {}
        yield from ((f"{_PREFIX}{name} {vote.source or ''}", count) for name, count in counts.items() if count)


def agreement(tallies: Mapping[str, int]) -> dict[str, Any]:
    """Shares of comparisons in which both gave the same side: of two judges, and of the model and a judge."""
    by_source: dict[str, Counter[str]] = defaultdict(Counter)
    for key, count in tallies.items():
        if count and key.startswith(_PREFIX):
            name, _, source = key.removeprefix(_PREFIX).partition(" ")
            by_source[source][name] = count

    def figures(counts: Counter[str]) -> dict[str, float | None]:
        return {
            "labels": counts["labels"],
            "with_judges": counts["others_agree"] / counts["others"] if counts["others"] else None,
            "with_model": counts["model_agrees"] / counts["model"] if counts["model"] else None,
        }

    busiest = sorted(by_source, key=lambda source: (-by_source[source]["labels"], source))[:_MOST_LISTED]
    return figures(sum(by_source.values(), Counter())) | {"sources": {one: figures(by_source[one]) for one in busiest}}


def judges_in_words(figures: Mapping[str, Any]) -> str:
    model = "" if figures["with_model"] is None else f", and the model agrees with a judge {figures['with_model']:.1%}"
    return f"Two judges agree {figures['with_judges']:.1%} of the time{model}"


def judge_in_words(figures: Mapping[str, Any]) -> str:
    shares = ((figures["with_judges"], "the others"), (figures["with_model"], "the model"))
    agreeing = (f"{share:.1%} agreement with {whom}" for share, whom in shares if share is not None)
    return ", ".join([counted(figures["labels"], "label"), *agreeing])
