"""Labeled boxes on an image, the anchors at a pixel, and an assignment."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from anchorcore import _checks as check
from anchorcore.anchors.grid import Anchors, get_anchor_boxes
from anchorcore.assign.match import Match
from anchorcore.plot.artists import (
    Axes,
    draw_caption,
    draw_outlines,
    get_color,
    prepare_axes,
    to_polygons,
)
from anchorcore_backends.arrays import Array, is_array, to_numpy

type ClassNames = Sequence[str] | Mapping[int, str]


def boxes(
    image: Array | None,
    boxes: Array,
    *,
    labels: Array | Sequence[str] | None = None,
    scores: Array | None = None,
    class_names: ClassNames | None = None,
    captions: bool = True,
    color: Any = None,
    linewidth: float = 2.0,
    rotated: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw one image's boxes, in a color for each label, and return the axes.

    Args:
        image: ``(H, W)``, ``(H, W, C)`` or ``(C, H, W)``; None draws on what `ax` shows.
            Values other than bytes are rescaled to 0 to 1 if they lie outside.
        boxes: ``(N, 4)`` corners in pixels. Rows that are not finite are skipped.
        labels: ``(N,)`` integers or strings.
        scores: ``(N,)``, written after the labels.
        class_names: The name of each integer label.
        captions: False omits the labels and scores, for crowded images.
        color: One matplotlib color for all boxes.
        linewidth: In points.
        rotated: Whether `boxes` are ``(N, 5)`` rotated boxes.
        ax: Where to draw. By default a new figure.

    Examples:
        >>> ax = ac.plot.boxes(np.zeros((40, 60)), [[5, 5, 30, 25]], labels=["cat"], scores=[0.9])
        >>> ax.texts[0].get_text()
        'cat 0.90'
    """
    corners = to_polygons(boxes, rotated)
    texts, color_indices = _resolve_names(labels, class_names, len(corners))
    if scores is not None:
        values = _to_list("scores", scores, len(corners))
        texts = [f"{text} {value:.2f}".lstrip() for text, value in zip(texts, values, strict=True)]
    colors = [get_color(color_index) if color is None else color for color_index in color_indices]
    return _draw_captioned_boxes(
        prepare_axes(image, ax), corners, texts if captions else [], colors, linewidth
    )


def anchors_at(
    image: Array | None,
    anchors: Anchors | Array,
    *,
    x: float,
    y: float,
    level: int | None = None,
    captions: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw the anchors whose center is nearest to a point, and return the axes.

    Args:
        image: As in `boxes`.
        anchors: `Anchors`, which show one cell of each level, or ``(N, 4)`` corners in pixels.
        x: Pixels from the left.
        y: Pixels from the top.
        level: Show only this level.
        captions: When one level is shown, write each anchor's width and height.
        ax: Where to draw. By default a new figure.

    Examples:
        >>> anchors = ac.anchors.faster_rcnn(64, convention="mmdet")
        >>> ax = ac.plot.anchors_at(None, anchors, x=30, y=30, level=0)
        >>> [text.get_text() for text in ax.texts]
        ['45 x 23', '32 x 32', '23 x 45']
    """
    point = np.array([check.validate_number("x", x), check.validate_number("y", y)])
    rows = check.validate_unbatched_rows("anchors", to_numpy(get_anchor_boxes(anchors)))
    spans = [x.span for x in anchors.levels] if isinstance(anchors, Anchors) else [slice(None)]
    if level is not None:
        spans = [check.get_option("level", level, dict(enumerate(spans)))]
    ax = prepare_axes(image, ax)
    for index, span in enumerate(spans):
        cell = _find_nearest_cell(rows[span], point)
        if len(spans) == 1:
            texts = [" x ".join(f"{side:.0f}" for side in box[2:] - box[:2]) for box in cell]
            colors = [get_color(i) for i in range(len(cell))]
            _draw_captioned_boxes(ax, to_polygons(cell), texts if captions else [], colors, 1.5)
        else:
            draw_outlines(ax, to_polygons(cell), [get_color(index)] * len(cell), linewidths=1)
    ax.plot(*point, "o", color="white", markeredgecolor="black")
    return ax


def _find_nearest_cell(rows: Array, point: Array) -> Array:
    rows = rows[np.isfinite(rows).all(axis=1)]
    if not len(rows):
        return rows
    centers = (rows[:, :2] + rows[:, 2:]) / 2
    nearest = centers[np.argmin(np.square(centers - point).sum(axis=1))]
    rounding = 1e-6 * np.abs(rows).max()  # of the corners, which the centers come from
    return rows[(np.abs(centers - nearest) <= rounding).all(axis=1)]


def assignment(
    image: Array | None,
    match: Match,
    boxes: Array,
    *,
    labels: Array | Sequence[str] | None = None,
    class_names: ClassNames | None = None,
    image_index: int | None = None,
    rotated: bool = False,
    ax: Axes | None = None,
) -> Axes:
    """Draw each object with its number of anchors, and those anchors thinly in its color.

    Args:
        image: As in `boxes`.
        match: From any assigner. A dot marks the center of each positive anchor.
        boxes: ``(G, 4)``: the objects of this image, with or without padding.
        labels: ``(G,)`` integers or strings.
        class_names: The name of each integer label.
        image_index: Which image of a batched `match` this is.
        rotated: Whether `boxes` are ``(G, 5)`` rotated boxes, which rotated anchors imply.
        ax: Where to draw. By default a new figure.

    Examples:
        >>> objects = [[1, 0, 11, 10]]
        >>> match = ac.assign.max_iou([[0, 0, 10, 10], [20, 0, 30, 10]], objects)
        >>> ac.plot.assignment(None, match, objects, labels=["cat"]).texts[0].get_text()
        'cat: 1 anchor'
    """
    index, anchors = to_numpy(match.index), to_numpy(match.anchors)
    has_rotated_anchors = anchors.shape[-1] == 5
    objects = to_polygons(boxes, rotated or has_rotated_anchors)
    anchors = np.broadcast_to(anchors, (*index.shape, anchors.shape[-1]))
    if image_index is not None and index.ndim == 2:
        if check.validate_count("image_index", image_index) >= len(index):
            raise ValueError(f"image_index must be below {len(index)}, got {image_index}")
        index, anchors = index[image_index], anchors[image_index]
    if index.ndim != 1:
        raise ValueError(f"match must be (N,), or (B, N) with image_index, got {index.shape}")
    object_index, positive_anchors = (
        index[index >= 0],
        to_polygons(anchors[index >= 0], has_rotated_anchors),
    )
    counts = np.bincount(object_index, minlength=len(objects))
    if len(counts) > len(objects):
        raise ValueError(f"boxes must hold the match's {len(counts)} objects, got {len(objects)}")
    names, _ = _resolve_names(labels, class_names, len(objects))
    texts = [
        f"{name}{': ' if name else ''}{count} anchor{'' if count == 1 else 's'}"
        for name, count in zip(names, counts, strict=True)
    ]
    ax, colors = (
        prepare_axes(image, ax),
        [get_color(matched_index) for matched_index in object_index],
    )
    draw_outlines(ax, positive_anchors, colors, linewidths=0.6, alpha=0.6)
    x, y = positive_anchors.mean(axis=1).T
    ax.scatter(x, y, s=6, color=colors, linewidths=0)
    return _draw_captioned_boxes(
        ax, objects, texts, [get_color(i) for i in range(len(objects))], 2.5
    )


def _draw_captioned_boxes(
    ax: Axes, corners: Array, texts: Sequence[str], colors: Sequence[Any], linewidth: float
) -> Axes:
    """Outline boxes, and caption each at its top corner, or where that enters the view."""
    draw_outlines(ax, corners, colors, linewidths=linewidth)
    low, high = np.sort([ax.get_xlim(), ax.get_ylim()]).T
    for box, text, color in zip(corners, texts, colors, strict=False):
        if text and np.isfinite(box).all() and ((box.max(0) >= low) & (box.min(0) <= high)).all():
            x, y = np.clip(min(box, key=lambda corner: (corner[1], corner[0])), low, high)
            draw_caption(ax, x, y, text, color)
    return ax


def _resolve_names(
    labels: Array | Sequence[str] | None, class_names: ClassNames | None, count: int
) -> tuple[list[str], list[int]]:
    """Return each box's name, and a color index that is equal for equal names."""
    if labels is None:
        return [""] * count, [0] * count
    values = _to_list("labels", labels, count)
    if any(isinstance(value, str) for value in values):
        indices = {value: index for index, value in enumerate(dict.fromkeys(values))}
        return [str(value) for value in values], [indices[value] for value in values]
    if not isinstance(class_names, Mapping):
        class_names = dict(enumerate(() if class_names is None else class_names))
    classes = [int(value) for value in values]
    return [str(class_names.get(label, label)) for label in classes], classes


def _to_list(name: str, values: Any, count: int) -> list[Any]:
    column = np.atleast_1d(to_numpy(values) if is_array(values) else values)
    check.validate_shape(name, column, (count,), "one per box")
    return list(column.tolist())
