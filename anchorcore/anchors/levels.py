"""Validation of the arguments that describe a detector's feature maps."""

import math
from collections.abc import Sequence
from typing import Any

from anchorcore import _checks as check

#: ``(height, width)``, or one number for a square.
type Size = float | Sequence[float]
#: For each level one number, or ``(y, x)``.
type Strides = Sequence[Size]
#: For each level ``(rows, columns)``, or one number for a square.
type Grids = Sequence[int | Sequence[int]]
type Numbers = tuple[float, ...]


def parse_level_list(name: str, values: Any, count: int | None = None) -> list[Any]:
    """Return `values` as a list with an entry for each level: `count` of them, or at least one."""
    values = check.to_python(values)
    if isinstance(values, str) or not isinstance(values, Sequence) or not values:
        raise ValueError(f"{name} must be a list with one entry per level, got {values!r:.60}")
    if count is not None and len(values) != count:
        raise ValueError(f"{name} must have {count} entries, one per level, got {len(values)}")
    return [check.to_python(value) for value in values]


def parse_positive_numbers(name: str, values: Any, min_count: int = 1) -> Numbers:
    """Return one positive number, or a list of at least `min_count`, as a tuple."""
    values = check.to_python(values)
    values = values if isinstance(values, Sequence) else [values]
    if len(values) < min_count:
        raise ValueError(f"{name} must hold at least {min_count} number, got {values!r:.60}")
    return tuple([check.validate_positive(name, value) for value in values])


def parse_level_ratios(ratios: Any, count: int, min_count: int = 1) -> list[Numbers]:
    """Return each level's aspect ratios, from a list for each or one list for all."""
    ratios = check.to_python(ratios)
    if isinstance(ratios, Sequence) and not all(map(check.is_number, ratios)):
        return [
            parse_positive_numbers("ratios", entry, min_count)
            for entry in parse_level_list("ratios", ratios, count)
        ]
    return [parse_positive_numbers("ratios", ratios, min_count)] * count


def parse_level_strides(strides: Strides) -> list[tuple[float, float]]:
    """Return each level's ``(y, x)`` stride."""
    return [
        check.validate_size("strides", stride) for stride in parse_level_list("strides", strides)
    ]


def compute_level_grids(
    image_size: tuple[float, float],
    strides: Sequence[tuple[float, float]] | None,
    grids: Grids | None,
) -> list[tuple[int, int]]:
    """Return each level's ``(rows, columns)``: those given, or enough cells to cover the image."""
    if grids is not None:
        count = None if strides is None else len(strides)
        return [parse_grid("grids", grid) for grid in parse_level_list("grids", grids, count)]
    if strides is None:
        raise TypeError(
            "give strides, or grids with each feature map's (rows, columns), got neither"
        )
    height, width = image_size
    # The rounding error of a stride such as 100 / 29 must not add a cell.
    return [(math.ceil(height / y - 1e-9), math.ceil(width / x - 1e-9)) for y, x in strides]


def parse_grid(name: str, grid: Any) -> tuple[int, int]:
    """Return ``(rows, columns)`` as integers."""
    rows, columns = check.validate_size(name, grid)
    if not (rows.is_integer() and columns.is_integer()):
        raise ValueError(f"{name} must hold whole numbers of rows and columns, got {grid!r:.60}")
    return int(rows), int(columns)
