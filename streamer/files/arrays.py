"""Works on a batch's column as a whole, whether that is a list of cells or an Arrow array of texts."""

from collections.abc import Callable
from itertools import compress
from typing import Any

import numpy as np
import pyarrow.compute
from numpy.typing import NDArray

from streamer.files.layout import cell_at
from streamer.files.rows import Batch, is_filled

Mask = NDArray[np.bool_]


def column_at(source: str, batch: Batch) -> Any:
    """Return a column by its heading, or the values at a path."""
    return batch.column(source) if source in batch.headings else [cell_at(source, row.cells) for row in batch.rows()]


def filled(column: Any) -> Mask:
    if isinstance(column, list):
        return np.fromiter(map(is_filled, column), bool, len(column))
    return np.asarray(pyarrow.compute.not_equal(pyarrow.compute.utf8_trim_whitespace(column), ""))


def selected(column: Any, mask: Mask) -> Any:
    if mask.all():
        return column
    return list(compress(column, mask)) if isinstance(column, list) else column.filter(mask)


def distinct(column: Any) -> tuple[list[Any], NDArray[np.integer]]:
    """Return values, and the place among them of each cell's. A list is not searched for repeats."""
    if isinstance(column, list):
        return column, np.arange(len(column))
    encoded = column.dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def where(column: Any, test: Callable[[Any], bool]) -> Mask:
    values, places = distinct(column)
    return np.fromiter(map(test, values), bool, len(values)).take(places)
