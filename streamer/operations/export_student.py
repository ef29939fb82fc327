"""Writes the latest student's network as a folder that `transformers` loads."""

import io
import zipfile
from contextlib import closing
from pathlib import Path
from typing import Any

import orjson

from streamer.errors import Stop
from streamer.kafka.student_topic import StudentTopic
from streamer.kafka.topics import Topics
from streamer.llm.cache import open_store
from streamer.settings import Settings
from streamer.student.certificate import Certificate
from streamer.student.model import weights_in
from streamer.student.store import last_student


def export_student(settings: Settings, out: Path, cache: Path | None) -> dict[str, Any]:
    """From a labelling job's `cache`, or else from the deployment. Returns what `quality.json` holds."""
    if out.exists() and any(out.iterdir()):
        raise Stop(f"{out} is not empty. Choose another --out.")
    weights, certificate = _from_job(cache) if cache else _from_deployment(Topics(settings))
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


def _from_deployment(topics: Topics) -> tuple[bytes, Certificate]:
    topic = StudentTopic()
    if topics.students.name in topics.existing():
        with topics.reading(topics.students, "export") as reader:
            for record in reader.read_to(topics.ends(topics.students)):
                topic.apply(record.key or b"", record.value)
    if not (topic.packed and topic.certificate):
        raise Stop(f"{topics.students.name} holds no student yet. Set student.enabled, and see `streamer status`.")
    if topic.intact != topic.certificate.student:
        raise Stop("a student is being published. Try again in a minute.")
    return weights_in(topic.packed), topic.certificate
