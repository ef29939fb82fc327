"""`streamer evaluate`"""

import asyncio
from collections.abc import Sequence
from contextlib import aclosing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import orjson
import typer
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table as Grid

from streamer.cli.common import Columns, Config, Encoding, LabelValues, create_out, layout_of, start, stderr, stdout
from streamer.errors import Stop
from streamer.evaluation.cases import read_cases
from streamer.llm.prompt import BYTES_PER_TOKEN
from streamer.settings import Reward, Settings

if TYPE_CHECKING:
    from streamer.evaluation.experiment import Contender, Run, Split

_ABLATIONS = "Ablations"


def evaluate(
    pool: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="Labelled pairs that seed the pool.")],
    train: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="Pairs to label, then learn from.")],
    test: Annotated[Path, typer.Option(exists=True, dir_okay=False, help="Pairs to score on.")],
    policies: Annotated[
        str, typer.Option(help="Names with commas between, or `all`. NAME@SOURCE uses only that source's labels.")
    ] = "none,knn,bandit",
    out: Annotated[Path, typer.Option(file_okay=False, help="For the report.")] = Path("streamer-report"),
    cache: Annotated[Path | None, typer.Option(help="The answer cache.", show_default="OUT/answers.sqlite")] = None,
    trials: Annotated[
        int | None,
        typer.Option(min=0, help="Ask the LLM about only this many training pairs; the rest just join the pool."),
    ] = None,
    test_limit: Annotated[int | None, typer.Option(min=1, help="Score only the first so many test pairs.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show a prompt and the cost, and call nothing.")] = False,
    per_label: Annotated[int | None, typer.Option(min=1, max=16, rich_help_panel=_ABLATIONS)] = None,
    reward: Annotated[Reward | None, typer.Option(rich_help_panel=_ABLATIONS)] = None,
    fit: Annotated[Literal["joint", "block"] | None, typer.Option(rich_help_panel=_ABLATIONS)] = None,
    epochs: Annotated[int, typer.Option(min=1, max=100, rich_help_panel=_ABLATIONS)] = 1,
    column: Columns = None,
    label_value: LabelValues = None,
    encoding: Encoding = "utf-8-sig",
    config: Config = None,
) -> None:
    """Compare selection policies on files, with no Kafka, through the code that the worker runs."""
    settings = start(config).changed(selection={"per_label": per_label}, bandit={"reward": reward, "fit": fit})
    from streamer.evaluation.experiment import Split

    layout = layout_of(column, label_value, encoding)
    seeds, training, held_out = (
        read_cases(path, layout, part) for path, part in ((pool, "pool"), (train, "train"), (test, "test"))
    )
    tried = training[:trials]
    split = Split(seeds, tried, training[len(tried) :], held_out[:test_limit], epochs)
    contenders = _contenders(policies, split)
    if dry_run:
        _show_cost(contenders, split, settings)
        return
    create_out(out)
    runs = asyncio.run(_run_all(contenders, split, settings, cache or out / "answers.sqlite"))
    write_report(runs, split, settings, out)


def _contenders(names: str, split: "Split") -> list["Contender"]:
    from streamer.evaluation.experiment import POLICIES, Contender

    wanted = POLICIES if names == "all" else dict.fromkeys(name.strip() for name in names.split(","))
    contenders = [Contender(name) for name in wanted]
    for contender in contenders:
        if contender.policy not in POLICIES:
            raise Stop(f"--policies: there is no '{contender.policy}'. Choose from {', '.join(POLICIES)}.")
        if not contender.view(split).pool:
            sources = ", ".join(sorted({case.source for case in split.pool if case.source})) or "none"
            raise Stop(f"--policies: the pool has no labels for {contender.name}. Its sources: {sources}.")
    return contenders


def _show_cost(contenders: Sequence["Contender"], split: "Split", settings: Settings) -> None:
    from streamer.embedding.embedder import make_embedder
    from streamer.evaluation.experiment import sample_prompts

    embedder = make_embedder(settings.embedder)
    grid = Grid("policy", "calls, at most", "prompt tokens, about", box=None)
    calls = tokens = 0
    for contender in contenders:
        sample = sample_prompts(contender, split, settings, embedder)
        cost = round(contender.calls(split) * sum(prompt.estimated_tokens for prompt in sample) / len(sample))
        grid.add_row(contender.name, f"{contender.calls(split):,}", f"{cost:,}")
        calls, tokens = calls + contender.calls(split), tokens + cost
    grid.add_row("total", f"{calls:,}", f"{tokens:,}", style="bold")
    stdout.print(f"A sample prompt for {settings.llm.model_name}:\n\n{sample[0].text}\n", soft_wrap=True)
    stdout.print(grid)
    stdout.print(f"Tokens are estimated at {BYTES_PER_TOKEN} bytes each. Cached answers cost nothing.")


async def _run_all(
    contenders: Sequence["Contender"], split: "Split", settings: Settings, cache: Path
) -> dict[str, "Run"]:
    from streamer.embedding.embedder import make_embedder
    from streamer.evaluation.experiment import run
    from streamer.llm.backend import make_backend
    from streamer.llm.cache import CachedBackend

    embedder, runs = make_embedder(settings.embedder), {}
    async with aclosing(CachedBackend(cache, settings, partial(make_backend, settings))) as backend:
        with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=stderr) as bar:
            tasks = [bar.add_task(escape(contender.name), total=contender.calls(split)) for contender in contenders]
            for contender, task in zip(contenders, tasks, strict=True):
                runs[contender.name] = await run(
                    contender, split, settings, embedder, backend, partial(bar.advance, task)
                )
                bar.update(task, completed=contender.calls(split))
    return runs


def write_report(runs: dict[str, "Run"], split: "Split", settings: Settings, out: Path) -> None:
    from streamer.evaluation.page import percent, render, versus
    from streamer.evaluation.report import Report

    report = Report(split, settings).figures(runs)
    (out / "report.json").write_bytes(orjson.dumps(report, option=orjson.OPT_INDENT_2))
    (out / "report.html").write_text(render(report), encoding="utf-8")
    grid = Grid("policy", "LLM's own", "less KNN", "final", "less KNN", box=None)
    for name, row in (report["baselines"] | report["policies"]).items():
        answers = [row.get(answer, {}) for answer in ("llm", "final")]
        grid.add_row(
            name, *(cell for a in answers for cell in (percent(a.get("accuracy")), versus(a.get("versus_knn"))))
        )
    stdout.print(grid)
    stdout.print(f"Accuracy in percent, with 95% intervals. The rest is in {out / 'report.html'}", soft_wrap=True)
