"""Fitting of the sizes and ratios of an anchor pyramid, as in RetinaNet and Faster R-CNN."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore.analysis.search import optimize_by_swaps
from anchorcore.analysis.shapes import compute_histogram
from anchorcore.anchors.levels import parse_positive_numbers
from anchorcore_backends.arrays import Array, copy_constant

#: The candidates, which include RetinaNet's, rounded for use in configs.
_SCALES = np.round(2 ** (np.arange(-12, 43) / 6), 2)
_RATIOS = np.round(2 ** (np.arange(-20, 21) / 4), 3)
MAX_PER_AXIS = 16
_SAMPLE_COUNT, _RESTART_COUNT = 2048, 8


class PyramidFit(NamedTuple):
    """The `sizes` and `ratios` that `anchors.pyramid` takes. Each is ascending."""

    sizes: Array
    """``(levels, num_sizes)``: square roots of the anchors' areas, in pixels."""
    ratios: Array
    """``(num_ratios,)``: height over width, the same on all levels."""
    scales: Array
    """``(num_sizes,)``: the sizes in strides, the same on all levels, as mmdet takes them."""


def fit_pyramid(
    wh: Array,
    *,
    strides: Sequence[float],
    num_sizes: int = 3,
    num_ratios: int = 3,
    positive: float = 0.5,
    seed: int = 0,
) -> PyramidFit:
    """Find the sizes and ratios of a RetinaNet-style pyramid that best match a dataset's boxes.

    This maximizes the mean best IoU plus the share of boxes whose best IoU is `positive` or more.
    The boxes are placed at random on the real grids, since a small anchor on a coarse grid is
    rarely aligned with a box. Sizes are searched from 1/4 to 128 strides in sixths of an octave,
    and ratios from 1/32 to 32 in quarters. It runs on the host.

    Args:
        wh: ``(N, 2)`` widths and heights in the network's pixels, as in `fit_anchors`.
        strides: Each level's stride: ``(8, 16, 32, 64, 128)`` for RetinaNet.
        num_sizes: Sizes per level, at most 16.
        num_ratios: Ratios per size, at most 16.
        positive: The assigner's threshold. With 0, only the mean best IoU counts.
        seed: The random seed of the box positions and the initial anchors.

    Examples:
        >>> wh = [[16, 64], [32, 128]]
        >>> fit = ac.fit_pyramid(wh, strides=[4, 8], num_sizes=1, num_ratios=1)
        >>> fit.sizes.tolist(), fit.ratios.tolist()
        ([[32.0], [64.0]], [4.0])
    """
    steps = np.array(parse_positive_numbers("strides", strides))
    for name, value in {"num_sizes": num_sizes, "num_ratios": num_ratios}.items():
        if check.validate_count(name, value, 1) > MAX_PER_AXIS:
            raise ValueError(f"{name} must be at most {MAX_PER_AXIS}, got {value}")
    positive = check.validate_number("positive", positive, 0, 1)
    rng = np.random.default_rng(check.validate_count("seed", seed))
    shapes, like = compute_histogram(wh)

    # Systematic sampling by area has a lower variance than random sampling.
    order = np.argsort(shapes.wh.prod(axis=1), kind="stable")
    sample_indices = np.searchsorted(
        shapes.weights[order].cumsum(), (np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT
    )
    table = _compute_best_ious(
        shapes.wh[order[sample_indices]], rng.random((2, _SAMPLE_COUNT)) * steps.max(), steps
    )
    table += table >= positive
    results = [
        _optimize_alternately(
            table,
            _sample_indices(_SCALES, num_sizes, rng),
            _sample_indices(_RATIOS, num_ratios, rng),
        )
        for _ in range(_RESTART_COUNT)
    ]
    _, rows, columns = max(results, key=lambda result: result[0])
    scales, ratios = np.sort(_SCALES[rows]), np.sort(_RATIOS[columns])
    return PyramidFit(*(copy_constant(x, like) for x in (np.outer(steps, scales), ratios, scales)))


def _compute_best_ious(wh: Array, centers: Array, strides: Array) -> Array:
    """Return ``(scales, ratios, P)``: each box's IoU with the nearest anchor of its best level."""
    table = np.zeros((len(_SCALES), len(_RATIOS), len(wh)), np.float32)
    roots = np.sqrt(_RATIOS, dtype=np.float32)[:, None]
    for stride in strides.tolist():
        center_offsets = centers % stride - stride / 2
        box = formulas.around(*np.concatenate([center_offsets, wh.T]).astype(np.float32))
        for row, size in zip(table, (_SCALES * stride).tolist(), strict=True):
            anchor = formulas.around(0.0, 0.0, size / roots, size * roots)
            np.maximum(row, formulas.iou(np, anchor, box), out=row)
    return table


def _sample_indices(candidates: Array, count: int, rng: np.random.Generator) -> Array:
    return rng.permutation(len(candidates))[:count]


def _optimize_alternately(table: Array, scales: Array, ratios: Array) -> tuple[float, Array, Array]:
    """Choose the scales for the ratios, and the ratios for the scales, until neither changes."""
    weights, previous_objective, objective = np.ones(table.shape[2], np.float32), -1.0, 0.0
    while objective > previous_objective:
        previous_objective, (_, scales) = (
            objective,
            optimize_by_swaps(table[:, ratios].max(axis=1), weights, scales),
        )
        objective, ratios = optimize_by_swaps(table[scales].max(axis=0), weights, ratios)
    return objective, scales, ratios
