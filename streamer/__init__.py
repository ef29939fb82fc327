"""Labels query-ad pairs with an LLM, and learns from expert labels.

Python programs may rely on the names below. Every module is internal.
"""

from typing import TYPE_CHECKING

from streamer.errors import Stop

if TYPE_CHECKING:
    from streamer.engine.api import Engine
    from streamer.engine.results import Result
    from streamer.student.savings import Savings

__all__ = ["Engine", "Result", "Savings", "Stop"]


def __getattr__(name: str) -> object:
    """These take seconds to import, so that waits until they are used."""
    if name not in __all__:
        raise AttributeError(f"module 'streamer' has no attribute '{name}'")
    from streamer.engine import api

    return getattr(api, name)
