"""`streamer evaluate`"""

import asyncio
import shlex
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from rich.table import Column
from rich.table import Table as Grid

from streamer.cli.common import Config, create_out, printable, start, stdout, warn
from streamer.cli.file_options import FileOptions, takes_file_options
from streamer.cli.progress import JobProgress
from streamer.files.table import Table, check_named_columns
from streamer.files.writing import check_folder
from streamer.settings.sections import Reward

if TYPE_CHECKING:
    from streamer.jobs.evaluate import Evaluation

_THREE_FILES = "With a split of your own"
_ABLATIONS = "Ablations"


def _part(meaning: str) -> Any:
    return typer.Option(exists=True, help=meaning, rich_help_panel=_THREE_FILES)


@takes_file_options()
def evaluate(
    judged: Annotated[
        list[Path] | None, typer.Argument(exists=True, help="Files of pairs that experts have judged.")
    ] = None,
    out: Annotated[Path, typer.Option(file_okay=False, help="For the report.")] = Path("streamer-report"),
    compare: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A TOML file of changed settings to score too.")
    ] = None,
    policies: Annotated[
        str, typer.Option(help="Names with commas between, or `all`. NAME@SOURCE uses only that source's labels.")
    ] = "none,knn,bandit",
    cache: Annotated[Path | None, typer.Option(help="The answer cache.", show_default="OUT/answers.sqlite")] = None,
    test_limit: Annotated[int | None, typer.Option(min=1, help="Score only so many pairs.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show a prompt and the cost, and call nothing.")] = False,
    pool: Annotated[Path | None, _part("Labelled pairs that seed the pool.")] = None,
    train: Annotated[Path | None, _part("Pairs to label, then learn from.")] = None,
    test: Annotated[Path | None, _part("Pairs to score on.")] = None,
    trials: Annotated[
        int | None,
        typer.Option(
            min=0, help="Ask about only so many training pairs; the rest join the pool.", rich_help_panel=_THREE_FILES
        ),
    ] = None,
    epochs: Annotated[int, typer.Option(min=1, max=100, rich_help_panel=_THREE_FILES)] = 1,
    per_label: Annotated[int | None, typer.Option(min=1, max=16, rich_help_panel=_ABLATIONS)] = None,
    reward: Annotated[Reward | None, typer.Option(rich_help_panel=_ABLATIONS)] = None,
    fit: Annotated[Literal["joint", "block"] | None, typer.Option(rich_help_panel=_ABLATIONS)] = None,
    *,
    file_options: FileOptions,
    config: Config = None,
) -> None:
    """Find out how good the labels would be, what they would cost, and which settings to deploy. No Kafka."""
    parts = {"pool": pool, "train": train, "test": test}
    has_split_options = any(parts.values()) or trials is not None or epochs > 1
    is_wrong = has_split_options if judged else not all(parts.values())
    if is_wrong:
        raise typer.BadParameter("give either JUDGED, or all of --pool, --train and --test with their options.")
    settings = start(config).changed(selection={"per_label": per_label}, bandit={"reward": reward, "fit": fit})
    from streamer.evaluation.cases import Split, as_cases, by_query, limited
    from streamer.jobs.evaluate import Evaluation, check_apart
    from streamer.learning.judged import read_judged

    layout = file_options.layout(settings)
    files = {"judged": judged} if judged else {part: [path] for part, path in parts.items() if path}
    cases = {}
    for part, paths in files.items():
        tables = [Table(path, layout, shares_layout=len(paths) > 1) for path in paths]
        labels, notes = read_judged(tables, settings.labels.resolve)
        check_named_columns(tables)
        cases[part] = as_cases(labels, part, settings)
        warn(notes)
    if judged:
        splits = by_query(cases["judged"], settings.selection.seed)
    else:
        tried = cases["train"][:trials]
        splits = [Split(cases["pool"], tried, cases["train"][len(tried) :], cases["test"], epochs)]
    evaluation = Evaluation(settings, limited(splits, test_limit), policies, compare)
    cache = cache or out / "answers.sqlite"
    if dry_run:
        _show_cost(evaluation, settings.llm.model_name, cache)
        return
    check_apart(out, [*(judged or ()), *parts.values(), cache])
    create_out(out)
    check_folder(out / "report.html")
    with JobProgress() as progress:
        report = asyncio.run(evaluation.write(out, cache, progress))
    _show(report, out)
    if judged:
        kept = f"--config={out / 'deploy.toml'}", f"--cache={cache}"
        command = ["streamer", "label", "FILE", *(f"--labels={path}" for path in judged), "--out=labelled.xlsx", *kept]
        command += file_options.as_arguments()
        stdout.print(f"Next: {shlex.join(command)}", soft_wrap=True)


def _show_cost(evaluation: "Evaluation", model: str, cache: Path) -> None:
    from streamer.llm.cost import Cost, money

    costs, assumptions = asyncio.run(evaluation.costs(cache))
    prices = [cost.price for cost in costs.values() if cost.price is not None]
    calls, tokens, _ = zip(*costs.values(), strict=True)
    grid = Grid("policy", "calls, at most", "prompt tokens, about", "price, about", box=None)
    for name, cost in (*costs.items(), ("total", Cost(sum(calls), sum(tokens), sum(prices) if prices else None))):
        price = "set budget.prompt_price" if cost.price is None else money(cost.price)
        grid.add_row(printable(name), f"{cost.calls:,}", f"{cost.prompt_tokens:,}", price)
    stdout.print(f"A sample prompt for {model}:\n\n{evaluation.sample_prompt()}\n", soft_wrap=True)
    stdout.print(grid)
    stdout.print(f"Cached answers are not counted. {assumptions}", soft_wrap=True)


def _show(report: dict[str, Any], out: Path) -> None:
    from streamer.evaluation.page import percent, versus
    from streamer.evaluation.words import verdict_lines

    verdict = Grid(Column(style="bold"), Column(), box=None, show_header=False, pad_edge=False)
    for heading, text in verdict_lines(report):
        verdict.add_row(printable(heading), text)
    against = ["against knn"] * ("knn" in report["policies"])
    policies = Grid("policy", "LLM's own", *against, "final", *against, box=None, pad_edge=False)
    for name, row in (report["baselines"] | report["policies"]).items():
        answers = [row.get(answer, {}) for answer in ("llm", "final")]
        cells = ([percent(one.get("accuracy")), versus(one.get("versus_knn"))][: 1 + len(against)] for one in answers)
        policies.add_row(printable(name), *chain.from_iterable(cells))
    headings = "calibration.threshold", "accuracy", "irrelevant: recall", "precision", "ads flagged"
    thresholds = Grid(*headings, box=None, pad_edge=False)
    for row in report["verdict"]["thresholds"]:
        thresholds.add_row(
            str(row["threshold"]), *(percent(row[k]) for k in ("accuracy", "recall", "precision", "flagged"))
        )
    stdout.print(verdict, "", policies, "", thresholds, "")
    if graded := report["verdict"]["grades"]:
        confusion = Grid("experts \\ final", *graded["grades"], box=None, pad_edge=False)
        for grade, counts in zip(graded["grades"], graded["final"]["confusion"], strict=True):
            confusion.add_row(grade, *map(str, counts))
        stdout.print(confusion, "")
    stdout.print(
        f"Figures are percentages. This run made {report['bill']}. The rest is in {out / 'report.html'}", soft_wrap=True
    )
    if report["earlier"]:
        warn([f"The earlier report is now in {report['earlier']}."])
