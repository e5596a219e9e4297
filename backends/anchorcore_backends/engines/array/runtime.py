"""Calls a formula on real arrays."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anchorcore_backends.arrays import (
    Array,
    DType,
    arange,
    full,
    get_device,
    get_index_dtype,
    get_namespace,
    has_float64,
    is_compiling,
    is_half,
    is_on_cpu,
    is_torch,
    reduce_buffer_size,
    stop_gradient,
    unstack_axis,
    widen_half,
)
from anchorcore_backends.compiler.formula import Column, Formula, Range, Row, Table
from anchorcore_backends.compiler.ops import OPS
from anchorcore_backends.compiler.tracer import trace_pair

#: From this size on, NumPy is faster on a broadcast operand if it is copied to the full shape.
_MIN_EXPANDED_SIZE = 4096
_MAX_LARGE_TILE_COST = 20


class FormulaNamespace:
    """The ``xp`` that a formula gets: the library's own functions, made consistent."""

    def __init__(self, like: Array) -> None:
        self._xp, self._like = get_namespace(like), like
        self.bool, self.int64, self.float = self._xp.bool, get_index_dtype(like), like.dtype

    def __getattr__(self, name: str) -> Any:
        if name not in OPS:
            raise AttributeError(f"formulas can use {', '.join(OPS)}, but not xp.{name}")
        definition = OPS[name].definition
        return functools.partial(definition, self) if definition else getattr(self._xp, name)

    def astype(self, x: Column, dtype: DType) -> Column:
        """Convert a column or a number."""
        if type(x) in (bool, int, float):
            return full((), x, self._like, dtype)
        return self._xp.astype(x, dtype)

    def where(self, condition: Column, a: Column, b: Column) -> Column:
        """Select by `condition`. Between two numbers, the result has the working dtype."""
        if type(a) in (int, float) and type(b) in (int, float):
            a = self.astype(a, self.float if float in (type(a), type(b)) else self.int64)
        return self._xp.where(condition, a, b)

    def maximum(self, a: Column, b: Column) -> Column:
        """Return the larger, or NaN."""
        return self._compute_extremum(self._xp.maximum, a, b)

    def minimum(self, a: Column, b: Column) -> Column:
        """Return the smaller, or NaN."""
        return self._compute_extremum(self._xp.minimum, a, b)

    def stop_gradient(self, x: Column) -> Column:
        """Return `x` as a constant for automatic differentiation."""
        return stop_gradient(x)

    def _compute_extremum(self, function: Callable[..., Column], a: Column, b: Column) -> Column:
        if type(a) in (int, float):
            a, b = b, a
        if self._xp is not np:  # given a Python number, torch would copy it from the host
            return function(a, full((), b, a) if type(b) in (int, float) else b)
        # NumPy leaves its vector loop if an operand is broadcast along the last axis.
        if type(b) in (int, float):
            return function(a, np.full(a.shape[-1:], b, a.dtype))
        if a.shape[-1:] == b.shape[-1:] or (both := np.broadcast(a, b)).size < _MIN_EXPANDED_SIZE:
            return function(a, b)
        long, short = (a, b) if a.shape[-1:] == both.shape[-1:] else (b, a)
        expanded = np.empty(both.shape, a.dtype)
        expanded[...] = short
        return function(expanded, long, out=expanded)


class TableReader:
    """What a formula gets for a `Table`."""

    def __init__(self, table: Table, xp: FormulaNamespace) -> None:
        self._table, self._xp = table, xp

    def __getitem__(self, index: Any) -> Column:
        indices = index if type(index) is tuple else (index,)
        entries, in_range = self._gather_entries(indices)
        return self._xp.where(in_range, entries, full((), self._table.fill, entries))

    def get_row(self, *index: Any) -> Row:
        """Return the entries along the last axis."""
        if not isinstance(self._table.array, np.ndarray):  # the array API cannot mix in a slice
            return tuple(self[(*index, column)] for column in range(self._table.array.shape[-1]))
        rows, in_range = self._gather_entries(index)
        return split_columns(np.where(in_range[..., None], rows, rows.dtype.type(self._table.fill)))

    def _gather_entries(self, index: Sequence[Any]) -> tuple[Array, Array]:
        """Return the entries at `index`, and the mask of those that are in range."""
        (array, rank, fill, loop_axes), xp = self._table, self._xp
        batch_shape, sizes = array.shape[:-rank], array.shape[-rank:]
        indices = [
            arange(size, array)[(..., *[None] * (len(batch_shape) - 1 - axis + loop_axes))]
            for axis, size in enumerate(batch_shape)
        ]
        in_range = None
        for position, size in zip(index, sizes, strict=False):
            position = xp.astype(position, xp.int64) if type(position) is int else position
            is_inside = (position >= 0) & (position < size)
            in_range = is_inside if in_range is None else in_range & is_inside
            indices.append(xp.where(is_inside, position, 0))
        if 0 in sizes:
            array = full((*batch_shape, *[size or 1 for size in sizes]), fill, array)
        if not isinstance(array, np.ndarray):
            indices = list(get_namespace(array).broadcast_arrays(*indices))
        return widen_half(array[tuple(indices)]), in_range


def call_formula(formula: Formula, rows: Sequence[Row], values: Sequence[Any] = ()) -> Any:
    """Call `formula` on rows of columns and on values.

    Python numbers become 0-d arrays first, so that arithmetic on them is in the working dtype,
    as it is in compiled engines.
    """
    like = get_prototype([row[0] for row in rows], values)
    xp = FormulaNamespace(like)
    values = [_prepare_value(x, xp, like) for x in values]
    if is_torch(like):  # torch.compile cannot trace errstate
        return formula(xp, *rows, *values)
    with np.errstate(all="ignore"):  # NaN and infinity are results, not errors
        reduce_buffer_size()
        return formula(xp, *rows, *values)


def get_prototype(rows: Sequence[Array], values: Sequence[Any]) -> Array:
    """Return an array that has the operands' library, device and working float dtype."""
    arrays = [*rows, *(x.array if type(x) is Table else x for x in values if _has_array(x))]
    xp = get_namespace(arrays[0])
    for x in arrays:
        if x.dtype in (xp.float32, xp.float64):
            return x
    is_wide = has_float64(arrays[0]) and not any(is_half(x) for x in arrays)
    return xp.empty((), dtype=xp.float64 if is_wide else xp.float32, device=get_device(arrays[0]))


def _has_array(value: Any) -> bool:
    return type(value) not in (int, float, Range)


def _prepare_value(value: Any, xp: FormulaNamespace, like: Array) -> Any:
    if type(value) in (int, float):
        return xp.astype(value, xp.float if type(value) is float else xp.int64)
    if type(value) is Range:
        return expand_range(value, like)
    return TableReader(value, xp) if type(value) is Table else value


def expand_range(index: Range, like: Array) -> Array:
    """Return the array that a `Range` represents."""
    count = math.prod(index.shape)
    return get_namespace(like).reshape(arange(count, like), index.shape)


def plan_function[F: Callable[..., Any]](function: F) -> F:
    """Return `function`: this engine has nothing to plan."""
    return function


def split_columns(rows: Array) -> Row:
    """Split the last axis into views."""
    if is_torch(rows):
        return unstack_axis(rows, -1)
    return tuple(rows[..., k] for k in range(rows.shape[-1]))


def copy_columns(rows: Array) -> Row:
    """Split the last axis into contiguous copies, for columns that are read many times."""
    return unstack_axis(get_namespace(rows).stack(split_columns(rows)), 0)


def get_tile_size(like: Array) -> int:
    """Return how many pairs to evaluate at once.

    NumPy is fastest when a formula's temporaries stay in cache. Other libraries pay much more per
    operation, so on the CPU their tile keeps IoU within about 100 MB. On a GPU each operation is a
    launch, and the tile keeps IoU within about 1 GB. ``torch.compile`` fuses most temporaries
    away, and would compile each tile separately.
    """
    if isinstance(like, np.ndarray):
        return 1 << 16
    if is_compiling(like):
        return 1 << 28
    return 1 << 21 if is_on_cpu(like) else 1 << 25


def get_pair_tile_size(formula: Formula, a: Array, b: Array, value_count: int) -> int:
    """Do `get_tile_size` for a formula of two rows and `value_count` other arguments.

    On a GPU, a formula with many more temporaries than IoU gets a smaller tile.
    """
    size = get_tile_size(a)
    if is_compiling(a) or is_on_cpu(a):
        return size
    cost = count_pair_operations(formula, a.shape[-1], b.shape[-1], value_count)
    return size if cost <= _MAX_LARGE_TILE_COST else size // 8


@functools.lru_cache(256)
def count_pair_operations(formula: Formula, width_a: int, width_b: int, value_count: int) -> int:
    """Return the number of operations that a formula takes for each pair of rows."""
    return trace_pair(formula, (width_a, width_b), value_count).cost


def split_range(count: int, step: int) -> list[slice]:
    """Cut ``range(count)`` into slices of `step` items. An empty range gives one empty slice."""
    if count <= max(step, 1):  # without `range`, which would make torch.compile fix both sizes
        return [slice(0, count)]
    step = max(step, 1)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def get_batch_size(*arrays: Array | None) -> int:
    """Return the broadcast size of the first axis, which is 1 or the same in all."""
    size = 1
    for x in arrays:
        if x is not None and x.shape[0] != 1:
            size = x.shape[0]
    return size


def get_image(x: Array, index: int) -> Array:
    """Return one image's part of an array that the batch may share."""
    return x[index if len(x) > 1 else 0]
