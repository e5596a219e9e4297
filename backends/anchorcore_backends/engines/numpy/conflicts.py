"""Greedy matching as one pass over the sorted pairs."""

import numpy as np

from anchorcore_backends.arrays import Array
from anchorcore_backends.results import Assignment


def match_one_to_one(values: Array, index: Array, row_count: int) -> Assignment:
    """See `primitives.match_one_to_one`."""
    result = Assignment(np.full((len(index), row_count), -1), np.full(index.shape[:2], -1))
    for image, lists in enumerate(index):
        is_listed = lists >= 0
        rows, columns = lists[is_listed], np.nonzero(is_listed)[0]
        order = np.lexsort((rows, -values[image][is_listed]))
        pairs: dict[int, int] = {}
        matched_columns = set()
        for row, column in zip(rows[order].tolist(), columns[order].tolist(), strict=True):
            if row not in pairs and column not in matched_columns:
                pairs[row] = column
                matched_columns.add(column)
        result.column_of_row[image, list(pairs)] = list(pairs.values())
        result.row_of_column[image, list(pairs.values())] = list(pairs)
    return result
