"""Programs rely on every name in `surface.txt`. Add a line for a new one, and never take one out."""

import inspect
import json
from pathlib import Path

import typer

import streamer
from streamer.cli.app import app
from streamer.settings import Settings
from streamer.worker.monitor.metrics import REGISTRY
from tests.support.cluster import ROOT


def commands(command, path):
    yield f"command {path}"
    yield from (f"command {path} {name}" for one in command.params for name in (*one.opts, *one.secondary_opts))
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def fields(schema, whole, path):
    if (target := schema.get("$ref", "")).startswith("#/$defs/"):
        yield from fields(whole["$defs"][target.removeprefix("#/$defs/")], whole, path)
    for name, inner in schema.get("properties", {}).items():
        yield f"field {path}.{name}"
        yield from fields(inner, whole, f"{path}.{name}")
    for inner in [*(one for way in ("anyOf", "oneOf", "allOf") for one in schema.get(way, ())), schema.get("items")]:
        yield from fields(inner, whole, path) if inner else ()


def surface():
    for name in streamer.__all__:
        public = getattr(streamer, name)
        yield f"python {name}"
        yield from (f"python {name}.{field}" for field in getattr(public, "_fields", ()))
        for method, function in inspect.getmembers(public, inspect.isfunction):
            if method == "__init__" or not method.startswith("_"):
                yield from (f"python {name}.{method} {one}" for one in inspect.signature(function).parameters)
    yield from commands(typer.main.get_command(app), "streamer")
    yield from (f"setting {name}.{key}" for name, section in Settings() for key in type(section).model_fields)
    for family in REGISTRY.collect():
        if "process" not in family.name:
            yield from (" ".join(["metric", sample.name, *sample.labels]) for sample in family.samples)
    for path in ROOT.glob("schemas/*.json"):
        if path.stem != "model-updates":  # only workers read it, and `test_formats` holds it
            yield from fields(schema := json.loads(path.read_text()), schema, path.stem)


def test_the_public_names_are_those_listed():
    assert sorted(set(surface())) == Path(__file__).with_name("surface.txt").read_text().splitlines()
