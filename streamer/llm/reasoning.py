"""Tells a model's reasoning from its answer. Text is blanked rather than cut, so that positions still match tokens."""

import re

from streamer.records.events import MAX_REASON_CHARS

_FLAGS = re.IGNORECASE | re.DOTALL
# An echo of the question is no more the model's answer than its reasoning is.
_NAMES = r"(?:\w+:)?(?:think(?:ing)?|thoughts?|reason(?:ing)?|reflection|scratchpad|analysis|query|ad)"
_OPENS = (
    rf"<{_NAMES}>|\[think(?:ing)?\]|◁think▷|<\|(?:begin_of|start)_(?:thought|thinking)\|>|"
    r"<\|channel\|?>\s*(?:analysis|commentary|thought)|\A(?-i:analysis(?=[A-Z]))|\A\s*here is my thought process:"
)
_CLOSES = (
    rf"</{_NAMES}>|\[/think(?:ing)?\]|◁/think▷|<\|end_(?:of_)?(?:thought|thinking)\|>|<channel\|>|"
    r"<\|channel\|>\s*final|assistantfinal|here is my response:|\.\.\.done thinking\."
)
_MARK = re.compile(rf"(?P<opens>{_OPENS})|{_CLOSES}", _FLAGS)
_SPECIAL_TOKEN = re.compile(r"<\|\w{1,30}\|>")
# Any other pair of marks, which may hold reasoning or the answer.
_OTHER_MARK = re.compile(
    r"[<\[]\|?(?P<closes>/|end_(?:of_)?)?(?:start_|begin_(?:of_)?)?(?P<name>[\w:-]{1,30})\|?[>\]]", _FLAGS
)
_REASON = re.compile(r'<reason>(.*?)(?:</reason>|\Z)|"reason"\s*:\s*"((?:[^"\\]|\\.)*)', _FLAGS)
ANSWER_TAGS = ("label", "answer", "final_answer")


def blank(text: str, start: int, end: int) -> str:
    return text[:start] + " " * (end - start) + text[end:]


def without_reasoning(reply: str) -> str:
    """Less what known marks enclose. A chat template may write the opening mark, and a cut reply lacks the last."""
    kept, opened, position = [], False, 0
    for mark in _MARK.finditer(reply):
        if mark["opens"] and not opened:
            kept.append((position, mark.start()))
        elif not mark["opens"] and not opened:
            kept.clear()
        opened, position = bool(mark["opens"]), mark.end()
    if not opened:
        kept.append((position, len(reply)))
    return _only(reply, kept)


def without_sections(text: str) -> str:
    """Less what any pair of marks encloses, apart from the answer's own tags."""
    openings: dict[str, int] = {}
    sections: list[tuple[int, int]] = []
    for mark in _OTHER_MARK.finditer(text):
        if (name := mark["name"].lower()) in ANSWER_TAGS:
            continue
        if not mark["closes"]:
            openings.setdefault(name, mark.start())
        elif name in openings:
            sections.append((openings.pop(name), mark.end()))
    kept, position = [], 0
    for start, end in sorted(sections):
        kept.append((position, max(position, start)))
        position = max(position, end)
    return without_special_tokens(_only(text, [*kept, (position, len(text))]))


def without_special_tokens(text: str) -> str:
    return _SPECIAL_TOKEN.sub(lambda token: " " * len(token[0]), text)


def _only(text: str, spans: list[tuple[int, int]]) -> str:
    parts, position = [], 0
    for start, end in spans:
        parts += [" " * (start - position), text[start:end]]
        position = end
    return "".join(parts).ljust(len(text))


def stated_reason(reply: str) -> str | None:
    """The last one, since a model may draft it while it thinks."""
    found = [tagged or quoted for tagged, quoted in _REASON.findall(reply)]
    return " ".join(found[-1].split())[:MAX_REASON_CHARS] or None if found else None
