"""The guidelines that a human judge is shown: the LLM's instruction, less what is only for a machine."""

import re

from streamer.llm.prompt import CAUTION, GRADES_TASK, LABELS_TASK, scale_in_words
from streamer.settings import Settings

# A sentence with tags that hold nothing says how to reply. One that fills them states a rule.
_ON_THE_REPLYS_FORM = re.compile(r"[^.!?\n]*<(Label|Reason)>(\.*</\1>|(?![^<\n]*</\1>))[^.!?\n]*[.!?]?")
_PART_OF_THE_PAIR = re.compile(r"(?P<article>\b[Tt]he )?<(?P<part>Query|Ad)>(</(?P=part)>)?")
_TAG = re.compile(r"</?[A-Za-z][\w-]*>")


def guidelines_for(settings: Settings) -> list[str]:
    """Return their lines."""
    text = settings.prompt.instruction or (GRADES_TASK if settings.scale else LABELS_TASK)
    text = _ON_THE_REPLYS_FORM.sub("", text.replace(CAUTION, ""))
    text = _TAG.sub("", _PART_OF_THE_PAIR.sub(lambda tag: (tag["article"] or "the ") + tag["part"].lower(), text))
    if settings.scale:
        text += f"\n{scale_in_words(settings.scale)}"
    return [line.strip() for line in text.splitlines() if line.strip()]
