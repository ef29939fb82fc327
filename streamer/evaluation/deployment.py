"""`deploy.toml`: the recommended settings as a file, and what a user must do besides to run with them."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import tomli_w
from pydantic_settings import EnvSettingsSource

from streamer.errors import Stop
from streamer.evaluation.redaction import shareable
from streamer.settings import Settings

# These sections are about where a worker runs, and an evaluation does not score them.
_NOT_DEPLOYED = ("kafka", "input", "registry", "control", "review", "worker", "state", "metrics", "log")
_ALWAYS_WRITTEN = ("llm.model", "llm.base_url", "selection.policy", "calibration.enabled", "calibration.threshold")


@dataclass(frozen=True)
class Deployment:
    """The contents of `deploy.toml`."""

    tables: Mapping[str, Mapping[str, Any]]
    notes: list[str]  # sentences on what the file lacks, and on what would override it
    overriding_variables: list[str]
    needs_openai_base_url: bool  # That variable has a login or a key which the file's own address lacks.

    @classmethod
    def of(cls, settings: Settings) -> Self:
        public = shareable(settings)
        not_default = settings.model_dump(exclude_defaults=True)
        tables: dict[str, dict[str, Any]] = {}
        for name, table in public.tables.items():
            for key, value in table.items():
                is_needed = key in not_default.get(name, ()) or f"{name}.{key}" in _ALWAYS_WRITTEN
                if is_needed and name not in _NOT_DEPLOYED:
                    tables.setdefault(name, {})[key] = value
        notes = [f"Left out: {sentence}" for sentence in public.left_out]
        unscored = [f"[{name}]" for name in _NOT_DEPLOYED if not_default.get(name)]
        if unscored:
            notes.append(
                f"Left out: your {', '.join(unscored)} settings, which were not scored. Add them for a worker."
            )
        overriding = _overriding_variables(settings)
        # A variable that supplies a secret must be changed, since the secret would go if it were unset.
        for variable in [one for one in overriding if any(one in sentence for sentence in public.left_out)]:
            overriding.remove(variable)
            notes.append(f"Change {variable} to that first: its present value would override deploy.toml.")
        if overriding:
            notes.append(f"Unset {' and '.join(overriding)}, whose present value would override deploy.toml.")
        return cls(tables, notes, overriding, public.lacks_part_of_the_address and not settings.llm.base_url)

    def as_toml(self) -> str:
        comments = ["For `streamer label` and `streamer run`, as --config.", *self.notes]
        heading = "".join(f"# {_on_one_line(comment)}\n" for comment in comments)
        return f"{heading}\n{tomli_w.dumps(self.tables)}"


def _on_one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _overriding_variables(settings: Settings) -> list[str]:
    """Return the environment's variables that disagree with these settings. A variable wins over `--config`."""
    variables = set()
    for name, table in EnvSettingsSource(Settings)().items():
        for key, value in table.items():
            if name not in _NOT_DEPLOYED and _would_change(settings, name, key, value):
                variables.update(_variables_that_set(name, key))
    return sorted(variables)


def _would_change(settings: Settings, section: str, key: str, value: Any) -> bool:
    wanted = getattr(getattr(settings, section), key)
    try:
        overridden = settings.changed(**{section: {key: _merged(wanted, value)}})
    except Stop:
        return True
    return bool(getattr(getattr(overridden, section), key) != wanted)


def _merged(from_file: Any, from_variable: Any) -> Any:
    """Return a setting's value when a file and a variable both give it. Tables are merged key by key."""
    if not isinstance(from_file, Mapping) or not isinstance(from_variable, Mapping):
        return from_variable
    return {**from_file, **{key: _merged(from_file.get(key), value) for key, value in from_variable.items()}}


def _variables_that_set(section: str, key: str) -> list[str]:
    """Return the setting's own variables, and its section's if that one's JSON has the key."""
    own = f"streamer_{section}__{key}__"
    found = []
    for variable, value in os.environ.items():
        is_its_section = variable.lower() == f"streamer_{section}"
        if f"{variable.lower()}__".startswith(own) or (is_its_section and key in map(str.lower, json.loads(value))):
            found.append(variable)
    return found
