"""Ad feeds often hold HTML. The models see the text that a browser would show."""

import html
import re
from html.entities import html5

_INLINE = "a|abbr|b|big|code|em|font|i|mark|s|small|span|strike|strong|sub|sup|u"
_BLOCK = (
    "article|blockquote|body|br|center|dd|div|dl|dt|figure|footer|h[1-6]|head|header|hr|html|iframe|img|li|link|meta|"
    "ol|p|pre|section|table|tbody|td|tfoot|th|thead|title|tr|ul"
)
# Only HTML's own tags, with nothing in them but attributes, so that `<2 m` and `size <S or M>` stay.
_TAG = re.compile(rf"</?(?:(?P<inline>{_INLINE})|{_BLOCK})(?:\s+[\w:-]+\s*=[^<>]*)?\s*/?>", re.IGNORECASE)
_UNSEEN = re.compile(r"<(script|style)\b[^<>]*>.*?(?:</\1\s*>|\Z)|<!--.*?(?:-->|\Z)", re.IGNORECASE | re.DOTALL)
_ENTITY = re.compile(r"&(?:amp;)?(#?\w{1,12};)")  # feeds often escape twice


def without_markup(text: str) -> str:
    if "<" not in text and "&" not in text:
        return text
    unescaped = _ENTITY.sub(_character, text)
    shown = _TAG.sub(lambda tag: "" if tag["inline"] else " ", _UNSEEN.sub(" ", unescaped))
    return text if shown == text else " ".join(shown.split()) or text


def _character(entity: re.Match[str]) -> str:
    name = entity[1]
    return html.unescape("&" + name) if name.startswith("#") else html5.get(name, entity[0].replace("&amp;", "&"))
