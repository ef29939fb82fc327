"""Writes the latest student's network as a folder that `transformers` loads."""

import io
import zipfile
from contextlib import closing
from pathlib import Path
from typing import Any

import orjson

from streamer.errors import Stop
from streamer.llm.cache import open_store
from streamer.stores.interface import Store
from streamer.student.certificate import Certificate
from streamer.student.model import weights_in
from streamer.student.store import last_student


def export_student(source: Store | Path, out: Path) -> dict[str, Any]:
    """Write the student of a store, or of a labelling job's answer cache. Return what `quality.json` holds."""
    if out.exists() and any(out.iterdir()):
        raise Stop(f"{out} is not empty. Choose another --out.")
    if isinstance(source, Path):
        weights, certificate = _from_job(source)
    else:
        packed, certificate = source.student()
        weights = weights_in(packed)
    quality = {"schema_version": 1, **certificate.figures()}
    try:
        zipfile.ZipFile(io.BytesIO(weights)).extractall(out)
        (out / "quality.json").write_bytes(orjson.dumps(quality, option=orjson.OPT_INDENT_2))
    except OSError as error:
        raise Stop(f"cannot write to {out} ({error.strerror}). Choose another --out.") from None
    return quality


def _from_job(cache: Path) -> tuple[bytes, Certificate]:
    with closing(open_store(cache)) as db:
        if found := last_student(db):
            return found
    raise Stop(
        f"{cache} holds no student. Run `streamer label` with student.enabled, on student.min_answers pairs or more."
    )
