"""A report's verdict in plain words, for the terminal and the page."""

from collections.abc import Mapping, Sequence
from typing import Any

from streamer.llm.cost import money
from streamer.records.judges import judge_in_words, judges_in_words

_PARTS = {"demonstrations": "Demonstrations", "bandit": "The bandit", "calibration": "Calibration"}
_BESIDE = {
    "demonstrations": "the LLM with KNN's examples, against the LLM with none",
    "bandit": "the LLM with the bandit's examples, against KNN's",
    "calibration": "the final answer, against the LLM's own",
}


def verdict_lines(report: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Each has a heading and a sentence."""
    verdict, setup = report["verdict"], report["setup"]
    caught = verdict["irrelevant"]
    unanswered = f" {verdict['unanswered']:,} got no answer, and count as wrong." * bool(verdict["unanswered"])
    majority = report["baselines"]["majority"]["final"]["accuracy"]
    lines = [
        (
            "Accuracy",
            f"{_accuracy(verdict['accuracy'])}. Always giving the commoner label scores {majority:.1%}.{unanswered}",
        ),
        (
            "Irrelevant ads",
            f"It finds {_share(caught['recall'])} of them (recall), and is right about {_share(caught['precision'])} "
            "of those that it flags (precision).",
        ),
    ]
    if grades := verdict.get("grades"):
        lines.append(("Grades", _grades(grades)))
    if (judges := verdict.get("judges")) and judges["with_judges"] is not None:
        lines.append(("Judges", f"{judges_in_words(judges)}."))
        lines += ((source or "(no source)", f"{judge_in_words(one)}.") for source, one in judges["sources"].items())
    for part, heading in _PARTS.items():
        if gain := verdict["gains"][part]:
            lines.append((heading, f"{_finding(gain)} This is {_BESIDE[part]}."))
        elif part == "calibration" and setup["settings"]["calibration"]["enabled"]:
            least = setup["settings"]["calibration"]["min_labels"]
            lines.append((heading, f"Not started: it needs {least} pairs to learn from, with 10 of each label."))
    lines.append(("A million pairs", _price(verdict["million_pairs"])))
    if student := report.get("student"):
        lines.append(("A student", _trades(student)))
    if other := report.get("comparison"):
        said = f"{_accuracy(other['accuracy'])}. {_finding(other['final']) if other['final'] else ''}"
        lines.append((f"With {other['name']}", f"{said} A million pairs: {_price(other['million_pairs'])}"))
    off = "" if verdict["calibrate"] else ", and calibration.enabled = false"
    why = f" ({verdict['reason']})" if verdict["reason"] else ""
    lines.append(("Deploy", f'selection.policy = "{verdict["policy"]}"{why}{off}. The settings are in deploy.toml.'))
    return [*lines, ("Method", _method(setup))]


def _share(share: float | None) -> str:
    return "none" if share is None else f"{share:.0%}"


def _accuracy(interval: Mapping[str, float]) -> str:
    return "{estimate:.1%} agree with the experts (95% interval {low:.1%} to {high:.1%})".format_map(interval)


def _finding(gain: Mapping[str, Any]) -> str:
    size = f"{100 * gain['difference']:+.1f} points ({100 * gain['low']:+.1f} to {100 * gain['high']:+.1f})"
    match gain["finding"]:
        case "gain":
            return f"Better: {size}."
        case "loss":
            return f"Worse: {size}."
        case "none":
            return f"No difference to speak of: {size}."
    return f"Too few labels to tell: {size}. About {gain['pairs_needed']:,} would show a difference worth having."


def _price(cost: Mapping[str, Any]) -> str:
    tokens = f"{cost['prompt_tokens'] / 1e6:,.0f} million prompt tokens"
    if cost["price"] is None:
        return f"About {tokens}. Set budget.prompt_price and budget.completion_price for their price."
    return f"About {money(cost['price'])} at your prices, for {tokens}."


def _grades(figures: Mapping[str, Any]) -> str:
    final, llm = figures["final"], figures["llm"]
    kappa = "" if final["weighted_kappa"] is None else f", weighted kappa {final['weighted_kappa']:.2f}"
    own = f" The LLM's own score {llm['accuracy']:.1%} and {llm['macro_f1']:.2f}." if llm else ""
    return f"{final['accuracy']:.1%} are the experts' grade, with macro-F1 {final['macro_f1']:.2f}{kappa}.{own}"


def _trades(curve: Sequence[Mapping[str, float]]) -> str:
    each = ("at {promise}, {call_share:.0%} of the calls and {accuracy:.1%}".format_map(point) for point in curve[1:])
    return (
        f"Asking every time scores {curve[0]['accuracy']:.1%}. By skip.disagreement: {'; '.join(each)}. "
        "These are for new queries and these few pairs: a student that has had more answers saves more."
    )


def _method(setup: Mapping[str, Any]) -> str:
    scored = f"{setup['test']:,} pairs of {setup['test_queries']:,} queries"
    if not setup["folds"]:
        return f"Scored on the test file's {scored}, after a pool of {setup['pool']:,} and {setup['trials']:,} trials."
    how = (
        f"Cross-validation by query, in {setup['folds']} folds" if setup["folds"] > 1 else "Some queries were held out"
    )
    return (
        f"{how}: {scored} were each scored after learning from about {setup['pool']:,} pairs of other queries. "
        "Queries that experts have judged usually score higher."
    )
