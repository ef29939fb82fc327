"""Says when a labeler's commit must store a bookmark. It is told the time, and does no I/O.

A bookmark in every commit would soon fill the summary topic, which `status` reads whole.
"""

import math
from collections.abc import Iterable, Mapping

from streamer.kafka.positions import BOOKMARK_SECONDS


class BookmarkSchedule:
    def __init__(self) -> None:
        self._unmarked: dict[int, int] = {}  # committed offsets that are ahead of their bookmarks
        self._marked_at: dict[int, float] = {}

    def assigned(self, starts: Mapping[int, int]) -> None:
        """These are due at once, since an operator may have reset them."""
        self._unmarked |= starts

    def revoked(self, partitions: Iterable[int]) -> None:
        for partition in partitions:
            self._unmarked.pop(partition, None)
            self._marked_at.pop(partition, None)

    def due(self, ends: Mapping[int, int], now: float, *, urgent: bool) -> dict[int, int]:
        """Return the bookmarks for a commit that reaches `ends`. If it is urgent, no partition is left behind."""
        return {
            partition: offset
            for partition, offset in {**self._unmarked, **ends}.items()
            if urgent or now - self._marked_at.get(partition, -math.inf) >= BOOKMARK_SECONDS
        }

    def committed(self, ends: Mapping[int, int], marked: Iterable[int], now: float) -> None:
        self._unmarked |= ends
        for partition in marked:
            del self._unmarked[partition]
            self._marked_at[partition] = now
