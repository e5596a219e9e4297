"""Plots of YOLO's anchors and grid cells."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from anchorcore import _checks as check
from anchorcore.anchors.levels import Size
from anchorcore.boxes import is_valid
from anchorcore.plot.artists import (
    Axes,
    draw_outlines,
    get_color,
    prepare_axes,
    pyplot,
    to_polygons,
)
from anchorcore.yolo import AnchorSet, assign_v3
from anchorcore.yolo.heads import resolve_version
from anchorcore.yolo.rows import compute_priors, describe_rows
from anchorcore_backends.arrays import Array, as_floats, to_numpy

_BACKGROUND_GRAY = 48  # a gray on which the palette and white both show


def yolo_anchors(
    image: Array | None,
    anchors: AnchorSet,
    boxes: Array,
    *,
    image_size: Size | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw all anchors around each object's center, in a color per level, and return the axes.

    Objects are dashed, and the anchor most like each in shape is thick.

    Args:
        image: The network's input, as in `boxes`, or None for a plain background.
        anchors: The model's `yolo.AnchorSet`.
        boxes: ``(G, 4)`` objects. Those that are empty or not finite are skipped.
        image_size: ``(height, width)``, if there is no image.
        ax: Where to draw. By default a new figure.

    Examples:
        >>> anchors = ac.yolo.AnchorSet([[10, 14], [60, 30]], strides=[16, 32])
        >>> ax = ac.plot.yolo_anchors(None, anchors, [[5, 35, 61, 63]], image_size=96)
        >>> [text.get_text() for text in ax.get_legend().get_texts()]
        ['stride 16', 'stride 32']
    """
    objects, (ax, size) = _to_valid_objects(boxes), _draw_background(image, image_size, ax)
    best = assign_v3(anchors, objects, image_size=size).slot_counts
    centers, start = (objects[:, None, :2] + objects[:, None, 2:]) / 2, 0
    for level, wh in enumerate(anchors.in_pixels):
        widths = 1 + 2 * best[:, start : start + len(wh)].ravel()
        shapes, start = _create_centered_polygons(centers, wh), start + len(wh)
        draw_outlines(ax, shapes, [get_color(level)] * len(shapes), linewidths=widths)
        ax.plot([], [], color=get_color(level), label=f"stride {anchors.strides[level]}")
    _draw_objects(ax, objects)
    ax.legend(loc="lower right")
    return ax


def yolo_levels(
    image: Array | None,
    anchors: AnchorSet,
    boxes: Array,
    pred_boxes: Array,
    *,
    version: str,
    image_size: Size | None = None,
    axes: Sequence[Sequence[Axes]] | None = None,
) -> Any:
    """Draw each level's grid and the cells that hold the objects' centers, side by side.

    The upper row shows the anchors of those cells, and the lower row the boxes that the network
    predicts from them, in the same colors.

    Args:
        image: As in `yolo_anchors`.
        anchors: As in `yolo_anchors`.
        boxes: As in `yolo_anchors`.
        pred_boxes: ``(N, 4)``: one image's boxes from `yolo.decode`.
        version: The version that they were decoded as, which gives their order.
        image_size: As in `yolo_anchors`.
        axes: Two rows with a column per level. By default a new figure.

    Returns:
        The ``(2, levels)`` array of axes.

    Examples:
        >>> anchors = ac.yolo.AnchorSet([[60, 30]], strides=[32])
        >>> decoded = ac.yolo.decode_boxes([np.ones((1, 4, 2, 3))], version="v3", anchors=anchors)
        >>> axes = ac.plot.yolo_levels(
        ...     np.zeros((64, 96)), anchors, [[5, 35, 61, 63]], decoded[0], version="v3"
        ... )
        >>> axes[0, 0].get_title()
        'stride 32, 2 x 3 cells: anchors'
    """
    kind, anchors = resolve_version(version, anchors, None)
    objects, count = _to_valid_objects(boxes), len(anchors.masks)
    if axes is None:
        figure = pyplot.figure(figsize=(3.6 * count, 7.4), layout="constrained")
        axes = figure.subplots(2, count, squeeze=False).tolist()
    panels = np.array(axes, object)
    check.validate_shape("axes", panels, (2, count), "a column per level")
    for panel in panels.flat:
        _, size = _draw_background(image, image_size, panel)
    grids, cells = anchors.grids(size), anchors.cells(objects, size)
    rows = describe_rows(anchors, grids, kind.anchor_first)
    priors = compute_priors(anchors, grids, kind.anchor_first)
    predictions = to_numpy(as_floats(pred_boxes=pred_boxes)[0])
    check.validate_shape(
        "pred_boxes", predictions, (rows.total, 4), f"one image's at a size of {size}"
    )

    for level, (before, after) in enumerate(panels.T):
        first, per_row, per_column, _ = rows.layout[rows.geometry[:, 6] == level].T
        index = (first + cells[:, level, :1] * per_row + cells[:, level, 1:] * per_column).ravel()
        colors = [get_color(anchor) for anchor in range(len(first))] * len(objects)
        shapes = (
            _create_centered_polygons(priors[index, :2], priors[index, 2:4]),
            to_polygons(predictions[index]),
        )
        for panel, polygons in zip((before, after), shapes, strict=True):
            _draw_grid(panel, grids[level], anchors.steps[level], cells[:, level])
            draw_outlines(panel, polygons, colors, linewidths=1.5)
            _draw_objects(panel, objects)
        title = "stride {}, {} x {} cells: anchors".format(anchors.strides[level], *grids[level])
        before.set_title(title, fontsize=10)
        after.set_title("after the network's offsets", fontsize=10)
    return panels


def _to_valid_objects(boxes: Array) -> Array:
    objects = check.validate_unbatched_rows("boxes", to_numpy(as_floats(boxes=boxes)[0]))
    return objects[is_valid(objects)]


def _draw_background(
    image: Array | None, image_size: Size | None, ax: Axes | None
) -> tuple[Axes, tuple[float, float]]:
    """Show the image or a plain background, and return its ``(height, width)`` too."""
    if (image is None) == (image_size is None):
        raise TypeError("give either an image or, with None for it, image_size")
    if image_size is None:
        ax = prepare_axes(image, ax)
        return ax, (float(ax.get_ylim()[0]), float(ax.get_xlim()[1]))
    height, width = check.validate_size("image_size", image_size)
    ax = prepare_axes(np.full((1, 1), _BACKGROUND_GRAY, np.uint8), ax)
    ax.images[-1].set_extent((0, width, height, 0))
    ax.set(xlim=(0, width), ylim=(height, 0))
    return ax, (height, width)


def _create_centered_polygons(centers: Array, wh: Array) -> Array:
    return to_polygons(np.concatenate([centers - wh / 2, centers + wh / 2], axis=-1).reshape(-1, 4))


def _draw_objects(ax: Axes, objects: Array) -> None:
    draw_outlines(
        ax, to_polygons(objects), ["white"] * len(objects), linewidths=1.5, linestyles="dashed"
    )
    x, y = (objects[:, :2] + objects[:, 2:]).T / 2
    ax.scatter(x, y, s=6, color="white", zorder=3)


def _draw_grid(ax: Axes, grid: tuple[int, int], step: tuple[float, float], cells: Array) -> None:
    """Draw the lines of a grid, and fill ``(G, 2)`` cells."""
    ys, xs = (np.arange(count + 1) * stride for count, stride in zip(grid, step, strict=True))
    ax.hlines(ys, 0, xs[-1], color="white", linewidth=0.3, alpha=0.35)
    ax.vlines(xs, 0, ys[-1], color="white", linewidth=0.3, alpha=0.35)
    for corners in _create_centered_polygons(((cells + 0.5) * step)[:, ::-1], np.array(step[::-1])):
        ax.fill(*corners.T, color="#ff4d4d", alpha=0.8, linewidth=0)
