"""Column-wise conversion of the lists in a COCO file."""

import contextlib
import dataclasses
import itertools
import math
import operator
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from anchorcore.files import text
from anchorcore.files.errors import InputError
from anchorcore_backends.arrays import Array

_CANONICAL_INTEGER = re.compile("0|[1-9][0-9]{0,99}")


@dataclasses.dataclass
class Table:
    """One list of the file. Rows are converted one at a time only to locate an error."""

    path: Path
    key: str
    rows: Sequence[Any]
    file_indices: Array | None = None  # each row's index in the file, after `select_rows`

    def format_location(self, row: int) -> str:
        """Return the location of `row` for a message."""
        index = row if self.file_indices is None else self.file_indices[row]
        return f"{self.path}, {self.key}[{index}]"

    def select_rows(self, mask: Array) -> Self:
        """Return a table of the rows where `mask` is true."""
        rows = list(itertools.compress(self.rows, mask.tolist()))
        return dataclasses.replace(self, rows=rows, file_indices=np.flatnonzero(mask))

    def get_column(self, field: str) -> list[Any]:
        """Return the raw values of `field`."""
        return list(map(operator.attrgetter(field), self.rows))

    def convert_column[T](self, field: str, convert: Callable[[Any], T]) -> list[T]:
        """Convert the values of `field`, each distinct value once."""
        values = self.get_column(field)
        with contextlib.suppress(InputError, TypeError):
            converted = {value: convert(value) for value in set(values)}
            return list(map(converted.__getitem__, values))
        return self.convert_each(field, convert)

    def convert_each[T](self, field: str, convert: Callable[[Any], T]) -> list[T]:
        """Convert the value of `field` in each row, adding the location to any error."""
        converted = []
        for row, value in enumerate(self.get_column(field)):
            try:
                converted.append(convert(value))
            except InputError as error:
                raise InputError(f'{self.format_location(row)}, "{field}": {error}') from None
        return converted

    def parse_numbers(self, field: str, limit: float = text.MAX_NUMBER) -> Array:
        """Return `field` as float64, with NaN where it is missing."""

        def parse_number(value: Any) -> float:
            return math.nan if value in (None, "") else text.parse_numbers([value])[0]

        values = self.get_column(field)
        if values.count(None) == len(values):
            return np.full(len(values), math.nan)
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if not (np.abs(numbers := np.fromiter(values, np.float64)) > limit).any():
                return numbers
        return np.array(self.convert_each(field, parse_number), np.float64)

    def parse_boxes(self) -> Array:
        """Return the ``(N, 4)`` float64 values of ``bbox``."""
        boxes = self.get_column("bbox")
        with contextlib.suppress(TypeError, ValueError, OverflowError):
            if set(map(len, boxes)) <= {4}:
                flat = np.fromiter(itertools.chain.from_iterable(boxes), float, 4 * len(boxes))
                if (np.abs(flat) <= text.MAX_NUMBER).all():
                    return flat.reshape(-1, 4)
        return np.array(self.convert_each("bbox", _parse_box))

    def join_ids(
        self, other: "Table", field: str, convert: Callable[[Any], Any], sort: bool = False
    ) -> tuple[Sequence[Any], Array]:
        """Return this table's ids, and the index in them of each `field` of `other`, or -1.

        If the file lacks this table, the ids are those that `other` uses.
        """
        references = other.convert_column(field, convert)
        ids = self.convert_column("id", convert) if self.rows else list(dict.fromkeys(references))
        index_by_id = {key: index for index, key in enumerate(sorted(ids) if sort else ids)}
        if len(index_by_id) < len(ids):
            last_row = {key: row for row, key in enumerate(ids)}
            key = next(key for row, key in enumerate(ids) if last_row[key] != row)
            location = self.format_location(last_row[key])
            raise InputError(f"{location}: the id {key!r:.60} is used twice")
        indices = np.fromiter(map(index_by_id.get, references, itertools.repeat(-1)), np.int64)
        return list(index_by_id), indices


def normalize_image_id(value: Any) -> int | str:
    """Return one representation of an image id, since files mix 7, 7.0 and "7"."""
    if type(value) is int or (isinstance(value, str) and not _CANONICAL_INTEGER.fullmatch(value)):
        return value
    return parse_integer(value, math.inf)


def parse_integer(value: Any, limit: float = 2**63) -> int:
    """Convert a number or a string to an integer whose magnitude is below `limit`."""
    if type(value) is int and abs(value) < limit:
        return value
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        if (isinstance(value, str) or value == int(value)) and abs(int(value)) < limit:
            return int(value)
    raise InputError(f"expected an integer of at most 64 bits, got {value!r:.60}")


def _parse_box(value: Any) -> list[float]:
    if value is None or len(value) != 4:
        values = None if value is None else list(value)
        raise InputError(f"expected [x, y, width, height], got {values!r:.60}")
    return text.parse_numbers(value)
