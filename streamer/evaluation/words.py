"""A report's verdict in plain words, for the terminal and the page."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from streamer.errors import counted
from streamer.llm.cost import money
from streamer.records.judges import judge_in_words, judges_in_words

Line = tuple[str, str]  # a heading and its sentences

_POLICY_GAINS = {
    "demonstrations": ("Demonstrations", "the LLM with KNN's examples, against the LLM with none"),
    "bandit": ("The bandit", "the LLM with the bandit's examples, against KNN's"),
}
_LONGEST_VALUE = 60


def verdict_lines(report: Mapping[str, Any]) -> list[Line]:
    """Return the verdict. It names the recommended settings first, since the figures after that are theirs."""
    verdict = report["verdict"]
    majority = report["baselines"]["majority"]["final"]["accuracy"]
    baseline = f"Always giving the commoner label scores {majority:.1%}."
    lines = [
        ("Recommended", _recommended(report)),
        ("Accuracy", f"{_accuracy(verdict['accuracy'])}. {baseline}{_unanswered(verdict)}"),
        ("Irrelevant ads", _irrelevant(verdict["irrelevant"])),
    ]
    if verdict["grades"]:
        lines.append(("Grades", _grades(verdict["grades"], report["setup"]["test"])))
    judges = verdict["judges"]
    if judges["with_judges"] is not None:
        lines.append(("Judges", f"{judges_in_words(judges)}."))
        lines += ((source or "(no source)", f"{judge_in_words(one)}.") for source, one in judges["sources"].items())
    lines += _gain_lines(report)
    lines.append(("A million pairs", _price(verdict)))
    if report["student"]:
        lines.append(("A student", _student(report["student"], verdict["unanswered"])))
    if report["comparison"]:
        lines += _comparison_lines(report["comparison"])
    lines.append(("Deploy", _deploy(verdict)))
    lines.append(("Method", _method(report["setup"])))
    return lines


def percent(share: float | None) -> str:
    return "–" if share is None else f"{100 * share:.1f}"


def versus(gap: Mapping[str, float] | None) -> str:
    """Return a difference and its interval, for a table. KNN's row is compared with itself, and gets a dash."""
    if not gap or gap["low"] == gap["high"] == 0:
        return "–"
    return f"{100 * gap['difference']:+.1f} ({100 * gap['low']:+.1f}, {100 * gap['high']:+.1f})"


def setting_value(value: object) -> str:
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def _recommended(report: Mapping[str, Any]) -> str:
    verdict = report["verdict"]
    per_label = verdict["demonstrations_per_label"]
    shown = f"{counted(per_label, 'demonstration')} of each label" if per_label else "no demonstrations"
    calibration = "on" if verdict["calibrate"] else "off"
    text = (
        f"{verdict['llm']} with the policy {verdict['policy']} ({shown}), calibration {calibration}, "
        f"and the embedder {verdict['embedder']}."
    )
    if verdict["policy"] != verdict["deployed_policy"]:
        text += " A worker cannot run that policy, so these figures are not those of deploy.toml."
    if report["student"]:
        text += " The accuracy and the price are those of asking every time, before any student."
    if _rival_won(report):
        return f"{text} This is with {report['comparison']['name']}, since {verdict['reason']}."
    return f"{text} That policy is chosen since {verdict['reason']}." if verdict["reason"] else text


def _rival_won(report: Mapping[str, Any]) -> bool:
    return bool(report["comparison"] and report["comparison"]["recommended"])


def _accuracy(interval: Mapping[str, float]) -> str:
    return "{estimate:.1%} agree with the experts (95% interval {low:.1%} to {high:.1%})".format_map(interval)


def _unanswered(figures: Mapping[str, Any]) -> str:
    count = figures["unanswered"]
    return f" {counted(count, 'pair')} got no answer, which counts as wrong." if count else ""


def _irrelevant(figures: Mapping[str, float | None]) -> str:
    recall = figures["recall"]
    precision = figures["precision"]
    found = "The scored pairs have none" if recall is None else f"It finds {recall:.0%} of them (recall of irrelevant)"
    if precision is None:
        return f"{found}. It flags no ad."
    return f"{found}. It is right about {precision:.0%} of the ads that it flags (precision of irrelevant)."


def _gain_lines(report: Mapping[str, Any]) -> list[Line]:
    verdict = report["verdict"]
    gains = verdict["gains"]
    scope = f", both without {report['comparison']['name']}" if _rival_won(report) else ""
    lines = [
        (heading, f"{_finding(gains[part])} This is {meaning}{scope}.")
        for part, (heading, meaning) in _POLICY_GAINS.items()
        if gains[part]
    ]
    if gains["calibration"]:
        action = "" if verdict["calibrate"] else " So it is turned off."
        if verdict["calibrate"] and gains["calibration"]["finding"] == "loss":
            action = " It stays on, as calibration.threshold or the --compare file asks."
        lines.append(("Calibration", f"{_finding(gains['calibration'])} This is calibration on, against off.{action}"))
    elif verdict["calibrate"] and not verdict["is_calibrated"]:
        least = verdict["calibration_min_labels"]
        lines.append(("Calibration", f"Not started: it needs {least} pairs to learn from, with 10 of each label."))
    return lines


def _finding(gain: Mapping[str, Any] | None) -> str:
    if not gain:
        return "Too few queries to compare."
    size = f"{100 * gain['difference']:+.1f} points ({100 * gain['low']:+.1f} to {100 * gain['high']:+.1f})"
    match gain["finding"]:
        case "gain":
            return f"Better: {size}."
        case "loss":
            return f"Worse: {size}."
        case "none":
            return f"No difference to speak of: {size}."
    return f"Too few labels to tell: {size}. About {gain['pairs_needed']:,} would show a difference worth having."


def _price(figures: Mapping[str, Any]) -> str:
    cost = figures["million_pairs"]
    if cost["calls"] and not cost["prompt_tokens"]:
        return "Unknown, since no answer came with a count of its tokens."
    tokens = f"{cost['prompt_tokens'] / 1e6:,.0f} million prompt tokens"
    retries = " A pair with no answer is priced as one call, and its retries add more." if figures["unanswered"] else ""
    if cost["price"] is None:
        return f"About {tokens}. Set budget.prompt_price and budget.completion_price for their price.{retries}"
    return f"About {money(cost['price'])} at your prices, for {tokens}.{retries}"


def _comparison_lines(comparison: Mapping[str, Any]) -> list[Line]:
    against = comparison["against"]
    changes = "; ".join(map(_change, comparison["changes"])) or "Nothing: it names the policy that was already chosen"
    result = f"{_result(comparison)} {_finding(comparison['final'])} A million pairs: {_price(comparison)}"
    return [
        (f"With {comparison['name']}", result),
        ("Without it", f"{_result(against)} A million pairs: {_price(against)}"),
        ("It changes", f"{changes}."),
        ("It flips", _flips(comparison["flips"])),
    ]


def _result(figures: Mapping[str, Any]) -> str:
    off = ", with calibration turned off since it did harm" if figures["calibration_turned_off"] else ""
    return f"{_accuracy(figures['accuracy'])}{off}.{_unanswered(figures)}"


def _change(change: Mapping[str, Any]) -> str:
    before = setting_value(change["before"])
    after = setting_value(change["after"])
    if before == after:
        return f"{change['setting']}, in a way that is not shown"
    if max(len(before), len(after)) > _LONGEST_VALUE:
        return str(change["setting"])
    return f"{change['setting']} from {before} to {after}"


def _flips(flips: Sequence[Mapping[str, Any]]) -> str:
    if not flips:
        return "No pair's final label."
    effects = Counter(flip["effect"] for flip in flips)
    return f"{counted(len(flips), 'pair')}: {', '.join(f'{count:,} {effect}' for effect, count in effects.items())}."


def _deploy(verdict: Mapping[str, Any]) -> str:
    written = "The recommended settings are in deploy.toml."
    if verdict["policy"] != verdict["deployed_policy"]:
        written = (
            f"A worker cannot run {verdict['policy']}, so deploy.toml has {verdict['deployed_policy']}, "
            "which was not scored. Add it to --policies for its figures."
        )
    return " ".join([written, *verdict["deploy_notes"]])


def _grades(figures: Mapping[str, Any], scored: int) -> str:
    final = figures["final"]
    llm = figures["llm"]
    kappa = "" if final["weighted_kappa"] is None else f", weighted kappa {final['weighted_kappa']:.2f}"
    text = f"{final['accuracy']:.1%} are the experts' grade, with macro-F1 {final['macro_f1']:.2f}{kappa}."
    if llm:
        text += f" The LLM's own score {llm['accuracy']:.1%} and {llm['macro_f1']:.2f}."
    if final["pairs"] < scored:
        text += f" This is of the {counted(final['pairs'], 'pair')} with both an expert's grade and an answer."
    return text


def _student(curve: Sequence[Mapping[str, float]], unanswered: int) -> str:
    always, *promised = curve
    each = ("at {promise}, {call_share:.0%} of the calls and {accuracy:.1%}".format_map(point) for point in promised)
    scope = " on the pairs that got an answer" if unanswered else ""
    return (
        f"Asking every time scores {always['accuracy']:.1%}{scope}. By skip.disagreement: {'; '.join(each)}. "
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
