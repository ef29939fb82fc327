"""Fetches Apache Kafka's jars from Maven, once for each user of a machine.

Invariant: the jars' folder appears only when it is whole. jgo takes a download that was cut short for a finished one,
so each attempt gets an empty cache of its own.
"""

import time
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from streamer.errors import Stop

_VERSION = "4.1.2"
_COORDINATES = f"org.apache.kafka:kafka_2.13:{_VERSION}+org.slf4j:slf4j-simple:1.7.36"
_ATTEMPTS = 3
_RETRY_SECONDS = 2
_REQUEST_SECONDS = 60


def kafka_jars() -> list[Path]:
    """Return the jars' paths. A process that finds another one downloading them waits for it."""
    folder = Path.home() / ".cache" / "streamer" / f"kafka-{_VERSION}"
    if not folder.exists():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.parent / "kafka.lock"):
                if not folder.exists():
                    _fetch(folder)
        except OSError as error:
            raise Stop(f"cannot keep Kafka's jars in {folder} ({error.strerror}). Make it writable.") from None
    return sorted(folder.glob("*.jar"))


def _fetch(folder: Path) -> None:
    for attempt in range(_ATTEMPTS):
        time.sleep(attempt * _RETRY_SECONDS)
        with TemporaryDirectory(prefix="partial-", dir=folder.parent) as name:
            scratch = Path(name)
            try:
                jars = _download(scratch)
            except Exception as error:  # jgo has no error type of its own
                cause = f"{type(error).__name__}: {error}".removesuffix(": ")
                continue
            whole = scratch / "whole"
            whole.mkdir()
            for jar in jars:
                jar.resolve().rename(whole / jar.name)
            whole.rename(folder)
            return
    raise Stop(
        f"cannot fetch Kafka's jars from Maven Central in {_ATTEMPTS} attempts ({cause}). "
        "Check the network, HTTPS_PROXY and the disk's free space, and try again."
    )


def _download(scratch: Path) -> list[Path]:
    from jgo.env import EnvironmentBuilder
    from jgo.maven import MavenContext

    context = MavenContext(repo_cache=scratch / "maven", timeout=_REQUEST_SECONDS)
    return list(EnvironmentBuilder(context, cache_dir=scratch / "jgo").from_endpoint(_COORDINATES).all_jars)
