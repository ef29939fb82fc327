"""Derives the text that the models read from the text that was given. It drops markup, and never words.

Hashes and ids rest on the text as it was given, so a change here changes none of them.
"""

import html
import json
import re
from collections.abc import Iterator
from html.entities import html5
from itertools import chain

import pydantic_core

JOINER = " | "  # between an ad's title, description and keywords

_INLINE = "a|abbr|b|big|code|del|em|font|i|ins|mark|s|small|span|strike|strong|sub|sup|u"
_ITEM = "dd|dt|li|tr"
_BLOCK = (
    "article|blockquote|body|br|center|div|dl|figure|footer|h[1-6]|head|header|hr|html|iframe|img|link|meta|"
    "ol|p|pre|section|table|tbody|td|tfoot|th|thead|title|ul"
)
_SELDOM_CLOSED = frozenset({"br", "hr", "li", "ol", "p", "ul"})
# Only HTML's own tags, with nothing in them but attributes, so that `<2 m` and `size <S or M>` stay.
_TAG = re.compile(
    rf"</?(?P<name>(?P<inline>{_INLINE})|(?P<item>{_ITEM})|{_BLOCK})(?:\s+[\w:-]+\s*=[^<>]*)?\s*/?>", re.IGNORECASE
)
_ALT = re.compile(r"""\salt\s*=\s*(["'])(.*?)\1""", re.IGNORECASE)  # what stands for a picture
_UNSEEN = re.compile(r"<(script|style)\b[^<>]*>(?:(?!<\1\b).)*?</\1\s*>|<!--(?:(?!<!--).)*?-->", re.I | re.DOTALL)
_ENTITY = re.compile(r"&(?:amp;)?(#?\w{1,12};)")  # Feeds often escape twice.
_ITEM_BREAK = "\ue000"  # It marks the edges of list items until they are joined. No script uses this character.
_PLACEHOLDER = re.compile(r"[–—-]+|NULL|NaN|nan|<NA>|\\N|[(\[<](?i:null)[)\]>]")
_NAME_OF_A_TEXT = re.compile(r"(text|title|headline|description)s?$", re.IGNORECASE)
_INSERTION = re.compile(r"\{(?:=|keyword|location|customizer|param\d)[^{}:(]*(?:\([^{}]*\))?:([^{}]*)\}", re.I)


def is_placeholder(text: str) -> bool:
    """Return whether the text is what a report or a database writes for an empty cell, such as `--` or `NULL`."""
    return bool(_PLACEHOLDER.fullmatch(text.strip()))


def plain_query(query: str) -> str:
    """People search for `<br>` and `<li>`, so a query keeps those too."""
    return _with_items_apart(_without_html(query, frozenset())) or query


def plain_ad(ad: str) -> str:
    """Return the ad as a searcher would have seen it. An ad of which nothing would be left stays as it is."""
    shown = _without_html(_INSERTION.sub(r"\1", JOINER.join(_cells(ad))), _SELDOM_CLOSED)
    texts = map(_with_items_apart, shown.split(JOINER))
    return JOINER.join(text for text in texts if text and not is_placeholder(text)) or ad


def _cells(ad: str) -> Iterator[str]:
    """Yield the texts that the ad was joined from. A JSON array of headlines gives the text of each."""
    while ad:
        headlines, rest = _leading_array(ad)
        if headlines:
            yield from headlines
            ad = rest.removeprefix(JOINER)
        else:
            cell, _, ad = ad.partition(JOINER)
            yield cell


def _leading_array(ad: str) -> tuple[list[str], str]:
    """Return the texts in a JSON array at the start of the ad, if there is one, and what follows it."""
    if not re.match(r'\[\s*[{"]', ad):
        return [], ad
    try:
        try:
            items, end = json.JSONDecoder().raw_decode(ad)
        except ValueError:  # A long ad is cut, which may be in the middle of the array.
            items, end = pydantic_core.from_json(ad, allow_partial="trailing-strings"), len(ad)
        texts = [list(_texts_in(item)) for item in items]
    except (ValueError, RecursionError):
        return [], ad
    is_whole_cell = end == len(ad) or ad.startswith(JOINER, end)
    whole_items = texts if ad[:end].endswith("]") else texts[:-1]
    return (list(chain.from_iterable(texts)), ad[end:]) if is_whole_cell and all(whole_items) else ([], ad)


def _texts_in(item: object, *, is_text: bool = True) -> Iterator[str]:
    """Yield an item's texts, but not an asset's bookkeeping, such as `"editorialStatus": "Active"`."""
    if isinstance(item, dict):
        for name, value in item.items():
            yield from _texts_in(value, is_text=bool(_NAME_OF_A_TEXT.search(name)))
    elif isinstance(item, list):
        for value in item:
            yield from _texts_in(value, is_text=is_text)
    elif item is not None and (is_text or " " in str(item)):
        yield str(item)


def _without_html(text: str, seldom_closed: frozenset[str]) -> str:
    """A bare tag that is never closed is taken as a word, as in `sizes <S> <M>` or `pick your <style>`."""
    if "<" not in text and "&" not in text:
        return text
    visible = _UNSEEN.sub(" ", _ENTITY.sub(_character, text))

    def shown_for(tag: re.Match[str]) -> str:
        name = tag["name"]
        if tag[0] == f"<{name}>" and name.lower() not in seldom_closed and not _is_closed(name, visible[tag.end() :]):
            return tag[0]
        if described := _ALT.search(tag[0]):
            return f" {described[2]} "
        return "" if tag["inline"] else _ITEM_BREAK if tag["item"] else " "

    shown = _TAG.sub(shown_for, visible)
    return text if shown == text else " ".join(shown.split())


def _is_closed(name: str, rest: str) -> bool:
    """An end tag in another letter case counts only if it comes next, so that `<S> was <s>9</s>` keeps its size."""
    following = re.search(rf"</?{name}>", rest, re.IGNORECASE)
    return f"</{name}>" in rest or bool(following and following[0].startswith("</"))


def _with_items_apart(text: str) -> str:
    return "; ".join(filter(None, map(str.strip, text.split(_ITEM_BREAK)))) if _ITEM_BREAK in text else text


def _character(entity: re.Match[str]) -> str:
    name = entity[1]
    return html.unescape("&" + name) if name.startswith("#") else html5.get(name, entity[0].replace("&amp;", "&"))
