"""`streamer run`"""

import os
from typing import Annotated, Literal

import structlog
import typer

from streamer.cli.common import Config, start
from streamer.errors import Stop

log = structlog.get_logger()


def run(
    role: Annotated[
        Literal["both", "labeler", "learner", "trainer"],
        typer.Option(help="What this process does. `both` is all of them."),
    ] = "both",
    config: Config = None,
) -> None:
    """Run the worker until SIGTERM or Ctrl-C. It creates the topics that are missing."""
    settings = start(config, quiet=False)
    from streamer.worker.service import Service

    status = 1
    try:
        Service(settings, role).run()
        log.info("stopped")
        status = 0
    except Stop as error:
        log.error(str(error))
    except Exception:
        log.exception("stopped by an unexpected error")
    # A thread that is still inside torch or librdkafka would hang or crash an orderly exit.
    os._exit(status)
