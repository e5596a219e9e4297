"""What a formula is, and the operands that it can take besides arrays and numbers.

A formula is a plain function ``f(xp, *rows, *values)``. A row arrives as a tuple of columns, a
value as one column. It is elementwise and has no branches: it uses arithmetic, comparisons,
``& | ~`` and the functions of `ops.OPS`. Constants are Python numbers. In the library's own
formulas, which the array engine calls directly, integer and boolean columns are combined with
float ones only through ``xp.astype(column, other.dtype)``.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

type Namespace = Any
type Column = Any
type Row = tuple[Column, ...]
type Formula = Callable[..., Any]
type Kind = Literal["bool", "int", "float"]


class Table(NamedTuple):
    """A value that a formula reads by index, with no gather before it.

    The formula gets an object on which ``table[i]`` or ``table[i, j]`` is a column, and
    ``table.get_row(i)`` is the tuple of all ``table[i, j]``. An index is an integer column or an
    integer. Only the array engine differentiates with respect to a table.
    """

    array: Any
    """``(*batch, *indexed)``."""
    rank: int
    """The number of indexed axes."""
    fill: float = 0
    """The value at an index that is out of range, such as -1."""
    loop_axes: int = 1
    """The batch axes broadcast with the loop's shape, less this many of its last axes."""


class Range(NamedTuple):
    """A value that is the loop's index along one axis, or its row-major index along several."""

    size: int | tuple[int, ...]
    axis: int = -1
    """The last of those axes, counted from the end."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the equivalent array."""
        sizes = self.size if isinstance(self.size, tuple) else (self.size,)
        return (*sizes, *[1] * (-self.axis - 1))


def all_finite(xp: Namespace, row: Row) -> Column:
    """Tell whether every column of a row is finite."""
    finite = xp.isfinite(row[0])
    for column in row[1:]:
        finite = finite & xp.isfinite(column)
    return finite
