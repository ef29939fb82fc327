"""Takes the secrets out of settings, since reports get passed around."""

import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import unquote_plus, urlsplit

from streamer.errors import Stop
from streamer.keys.effective import SECRET_PARAMETER
from streamer.settings import Settings

_SECRET_NAME = re.compile(
    r"(key|token|sig|signature|auth|pass|pwd|jwt|bearer|cookie)s?($|[^a-z])"
    r"|secret|passw|passphrase|credential|authori[sz]ation|api.?key|connection.?string",
    re.IGNORECASE,
)
_HARMLESS_NAME = re.compile(r"prompt_cache_key|(bos|eos|pad|stop|unk)_tokens?")
_NAMED_IN_TEXT = re.compile(r"(?:^|[?&;])\s*([\w-]+)\s*(?:[=:]|$)")  # a header, a parameter, or either's name alone
_SECRET_TEXT = re.compile(
    r"^(Bearer|Basic|Token) \S+$"  # an Authorization header
    r"|\b(sk-|hf_|gsk_|xai-|ghp_|AKIA|AIza|eyJ)[\w-]{12,}"  # well-known kinds of key
    r"|^(?=.*\d)[A-Za-z0-9+=]{32,}$"  # a long run of letters and digits
    r"|://[^/\s]*@"  # a login in an address
)


class Shareable(NamedTuple):
    """Settings that may be shown to anyone."""

    tables: dict[str, dict[str, Any]]  # every setting that has a value, by section
    lacks_part_of_the_address: bool
    left_out: list[str]  # a sentence for each thing that is missing, which says how to supply it


def shareable(settings: Settings) -> Shareable:
    """Return the settings in force, less their secrets. The server is named even if OPENAI_BASE_URL gave it."""
    tables = settings.model_dump(mode="json", exclude_none=True)
    llm = tables["llm"]
    llm["model"] = settings.llm.model_name
    left_out = []
    removed: list[str] = []
    server = llm.pop("base_url", None) or os.environ.get("OPENAI_BASE_URL", "").strip()
    if server and settings.llm.backend == "openai":
        llm["base_url"], removed = _public_address(server)
        if removed:
            left_out.append(
                f"{' and '.join(removed)} of llm.base_url. Set STREAMER_LLM__BASE_URL to the whole address."
            )
    llm["extra_body"], fields = _public_fields(settings.llm.extra_body)
    if fields:
        left_out.append(
            f"{', '.join(fields)} of llm.extra_body, as secret or null. "
            "Set STREAMER_LLM__EXTRA_BODY to a JSON object with the missing fields."
        )
    return Shareable(tables, bool(removed), left_out)


def _public_address(url: str) -> tuple[str, list[str]]:
    """Return an address without its login and secret parameters, and the names of what was removed."""
    try:
        parts = urlsplit(url)
    except ValueError:
        raise Stop("OPENAI_BASE_URL is no address. Write it as https://host/v1.") from None
    login, _, host = parts.netloc.rpartition("@")
    removed = ["the login"] if login else []
    kept = []
    for parameter in filter(None, parts.query.split("&")):
        name, _, value = map(unquote_plus, parameter.partition("="))
        if _SECRET_TEXT.search(name):
            removed.append("a parameter")
        elif _is_secret_name(name) or _SECRET_TEXT.search(value):
            removed.append(f"the parameter {name}")
        else:
            kept.append(parameter)
    return parts._replace(netloc=host, query="&".join(kept), fragment="").geturl(), removed


def _public_fields(fields: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """Return the fields that can be written, and the dotted names of the others."""
    kept = {}
    removed = []
    for name, value in fields.items():
        if isinstance(value, Mapping) and not _is_secret_name(name):
            kept[name], inner = _public_fields(value)
            removed += [f"{name}.{one}" for one in inner]
        elif _must_go(name, value):
            removed.append(name)
        else:
            kept[name] = value
    return kept, removed


def _must_go(name: str, value: Any) -> bool:
    """Return whether a field looks secret, or holds a null, which TOML cannot write. A list stays or goes whole."""
    if isinstance(value, bool) or (_is_numeric(value) and "token" in name.lower()):  # such as max_tokens
        return False
    if value is None or _is_secret_name(name):
        return True
    if isinstance(value, Mapping):
        return any(_must_go(key, inner) for key, inner in value.items())
    if isinstance(value, list):
        return any(_must_go(name, item) for item in value)
    if not isinstance(value, str):
        return False
    return bool(_SECRET_TEXT.search(value)) or any(map(_is_secret_name, _NAMED_IN_TEXT.findall(value)))


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list) else isinstance(value, int | float)


def _is_secret_name(name: str) -> bool:
    looks_secret = SECRET_PARAMETER.fullmatch(name) or _SECRET_NAME.search(name)
    return bool(looks_secret) and not _HARMLESS_NAME.fullmatch(name)
