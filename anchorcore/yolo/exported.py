"""From an exported model's one output array to detections."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anchorcore import _checks as check
from anchorcore import formulas
from anchorcore._scores import convert_score_threshold, validate_threshold_scale
from anchorcore.anchors.levels import Size, Strides
from anchorcore.detection import Detections, Options, create_options
from anchorcore.rotated import formulas as rotated
from anchorcore.yolo.heads import convert_outputs, create_head, resolve_version
from anchorcore.yolo.versions import VERSIONS
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array, to_numpy
from anchorcore_backends.compiler.formula import Column, Namespace, Row
from anchorcore_backends.dispatch import can_read_values, planned_composite
from anchorcore_backends.results import Candidates

#: Whether a version exports ``(B, channels, N)`` without objectness, or ``(B, N, channels)`` with.
_CHANNELS_FIRST = {
    **dict.fromkeys(("v5", "v7", "yolox"), False),
    **dict.fromkeys(("v8", "v9", "v10", "v11", "v12", "v26"), True),
}
#: A dequantized probability can exceed 1 by a few quantization steps.
_MAX_PROBABILITY = 1.05
#: The center of a normalized box can be outside the input, but not by this many times its size.
_MAX_NORMALIZED_CENTER = 8.0
#: The row count of an end-to-end export with default settings, and the largest one considered.
_END_TO_END_ROWS, _MAX_END_TO_END_ROWS = 300, 1000


class _Layout(NamedTuple):
    """What the channels of an output hold."""

    channels_first: bool
    classes: slice
    oriented: bool
    scale: tuple[float, float]  # from the boxes' unit to pixels: along y, then along x


def detect(
    output: Array,
    *,
    version: str,
    num_classes: int,
    extra: int = 0,
    oriented: bool = False,
    kind: str = "iou",
    normalized: bool = False,
    input_size: Size | None = None,
    strides: Strides = (8, 16, 32),
    score_threshold: float | Sequence[float] | Array = 0.25,
    iou_threshold: float = 0.45,
    max_detections: int = 300,
    max_candidates: int | None = None,
    multi_label: bool = False,
    class_agnostic: bool = False,
) -> Detections:
    """Run `detect` on what an exported YOLO model returns. Only rows that pass are converted.

    The ``(B, K, 6)`` rows of an end-to-end export go to `parse_detections` instead. A quantized
    output must be dequantized first.

    Args:
        output: For v5, v7 and YOLOX ``(B, N, 5 + C)``: center, size, objectness and class
            probabilities. From v8 on ``(B, 4 + C, N)``, without objectness.
        version: ``"v5"``, ``"v7"``, ``"yolox"``, ``"v8"``, ``"v9"``, ``"v10"``, ``"v11"``,
            ``"v12"`` or ``"v26"``.
        num_classes: C. A shape that does not fit it and the version is an error.
        extra: The number of channels after the classes, such as 32 mask weights or 51 keypoint
            values. `Detections.index` leads to them.
        oriented: From v8 on: one last channel holds the angle, and boxes are ``(B, K, 5)``.
        kind: The overlap that suppresses: as in `iou` or, if `oriented`, in `rotated.iou`.
        normalized: The boxes are fractions of `input_size`, as LiteRT exports give them.
        input_size: The input's ``(height, width)``. For `normalized` boxes, and for YOLOX, whose
            export leaves the boxes raw. An export that decodes them has the layout of ``"v5"``.
        strides: For YOLOX.
        score_threshold: As in `anchorcore.detect`, at most 1. A score is objectness times class
            probability.
        iou_threshold: As in `anchorcore.detect`.
        max_detections: As in `anchorcore.detect`.
        max_candidates: As in `anchorcore.detect`.
        multi_label: As in `anchorcore.detect`.
        class_agnostic: As in `anchorcore.detect`.

    Returns:
        `Detections` in the pixels of the network's input.

    Examples:
        >>> output = np.array([[[20, 20, 10, 10, 0.9, 0.1], [21, 20, 10, 10, 0.8, 0.1]]]).mT
        >>> ac.yolo.detect(output, version="v8", num_classes=2)[0].boxes
        array([[15., 15., 25., 25.]])
    """
    channels_first = check.get_option("version", version, _CHANNELS_FIRST)
    overlap = check.get_option("kind", kind, rotated.OVERLAPS if oriented else formulas.OVERLAPS)
    if oriented and not channels_first:
        raise ValueError(f"oriented=True requires version 'v8' or later, got {version!r}")
    (output,), first_class = convert_outputs(output=output), 4 if channels_first else 5
    class_count = check.validate_count("num_classes", num_classes, 1)
    _validate_shape(
        output, version, class_count, check.validate_count("extra", extra), bool(oriented)
    )
    if version == "yolox":
        scale, priors = (1.0, 1.0), _get_yolox_priors(output, normalized, input_size, strides)
    else:
        scale, priors = _get_scale(normalized, input_size), None
    classes = slice(first_class, first_class + class_count)
    threshold = convert_score_threshold(score_threshold, output, class_count)
    validate_threshold_scale(score_threshold)
    options = create_options(
        overlap, iou_threshold, max_detections, max_candidates, multi_label, class_agnostic
    )
    layout = _Layout(channels_first, classes, bool(oriented), scale)
    return Detections(*_detect_output(output, threshold, priors, layout, options))


def parse_detections(
    rows: Array,
    *,
    oriented: bool = False,
    score_threshold: float | Sequence[float] | Array = 0.25,
    extra: int = 0,
    normalized: bool = False,
    input_size: Size | None = None,
) -> Detections:
    """Read the rows of an end-to-end export: YOLO26, YOLOv10, or any model exported with its NMS.

    Nothing is suppressed. Rows are sorted by score, and ties go to the lower index. A row whose box
    or score is not finite is left out.

    Args:
        rows: ``(B, K, 6)``: ``x1, y1, x2, y2, score, class``. If `oriented`, ``(B, K, 7)``:
            ``cx, cy, w, h, score, class, angle``.
        oriented: The rows hold rotated boxes, and the result's boxes are ``(B, K, 5)``.
        score_threshold: Scores must be strictly above it. One number, or one per class.
        extra: The number of further columns, such as 32 mask weights. `Detections.index` leads to
            them.
        normalized: The boxes are fractions of `input_size`.
        input_size: For `normalized` boxes: the input's ``(height, width)``.

    Returns:
        `Detections` in the pixels of the network's input, padded to K.

    Examples:
        >>> rows = np.array([[[15, 15, 25, 25, 0.9, 7], [0, 0, 9, 9, 0.1, 2]]])
        >>> found = ac.yolo.parse_detections(rows)[0]
        >>> found.boxes, found.labels
        (array([[15., 15., 25., 25.]]), array([7]))
    """
    (rows,), scale = convert_outputs(rows=rows), _get_scale(normalized, input_size)
    width = 6 + check.validate_count("extra", extra) + bool(oriented)
    if rows.ndim != 3 or rows.shape[2] != width:
        raise ValueError(
            f"rows must have shape (B, K, {width}) for oriented={oriented} and extra={extra}, got "
            f"{tuple(rows.shape)}. An output with a score for each class goes to yolo.detect"
        )
    threshold = convert_score_threshold(
        score_threshold, rows, check.get_length(score_threshold) or 1
    )
    validate_threshold_scale(score_threshold)
    return Detections(*_parse_rows(rows, threshold, bool(oriented), scale))


@planned_composite
def _detect_output(
    output: Array, threshold: Array | float, priors: Array | None, layout: _Layout, options: Options
) -> Candidates:
    table = output.mT if layout.channels_first else output
    if not layout.channels_first and layout.classes == slice(5, 6):
        _reject_end_to_end_rows(table)
    rows = table[..., :4]
    candidates = options.select_candidates(
        primitives.join_rows(rows, table[..., -1:]) if layout.oriented else rows,
        table[..., layout.classes],
        threshold,
        None if layout.channels_first else table[..., 4],
    )
    _validate_candidates("output", candidates, layout.scale)
    if priors is not None:
        values = [candidates.index, primitives.Table(priors, 2), 1.0]
        boxes = primitives.map_rows(_decode_yolox, candidates.rows, values=values)
    else:
        convert = _scale_box if layout.oriented else _scale_to_corners
        boxes = primitives.map_rows(convert, candidates.rows, values=layout.scale)
    return options.suppress_candidates(Candidates(boxes, *candidates[1:]))


@planned_composite
def _parse_rows(
    rows: Array, threshold: Array | float, oriented: bool, scale: tuple[float, float]
) -> Candidates:
    class_count = math.inf if isinstance(threshold, float) else threshold.shape[0]
    if can_read_values(rows):
        _validate_classes(to_numpy(rows), class_count)
    fields = primitives.map_rows(
        _parse_oriented_row if oriented else _parse_row, rows[..., : 6 + oriented], values=scale
    )
    if not isinstance(threshold, float):
        threshold = primitives.gather_values(threshold, fields["labels"], math.inf)
    scores = primitives.map_rows(_mask_score, values=[rows[..., 4], threshold])
    candidates = primitives.select_candidates(
        fields["boxes"], scores[..., None], -math.inf, limit=rows.shape[1], padded=True
    )
    _validate_candidates("rows", candidates, scale, scaled=True)
    labels = primitives.gather_values(fields["labels"], candidates.index, -1)
    return candidates._replace(labels=labels)


def _scale_box(_: Namespace, box: Row, y_scale: Column, x_scale: Column) -> Row:
    x1, y1, x2, y2, *angle = box
    return x1 * x_scale, y1 * y_scale, x2 * x_scale, y2 * y_scale, *angle


def _scale_to_corners(xp: Namespace, box: Row, y_scale: Column, x_scale: Column) -> Row:
    return formulas.around(*_scale_box(xp, box, y_scale, x_scale))


def _decode_yolox(
    xp: Namespace, raw: Row, index: Column, priors: Any, center_range: Column
) -> Column:
    code = VERSIONS["yolox"].code
    assert code is not None
    return code.decode(xp, raw, priors.get_row(index), center_range)


def _parse_row(xp: Namespace, row: Row, *scale: Column) -> dict[str, Column]:
    *box, _score, label = row
    label = xp.astype(xp.where(xp.isfinite(label), label, -1.0), xp.int64)
    return {"boxes": _scale_box(xp, tuple(box), *scale), "labels": label}


def _parse_oriented_row(xp: Namespace, row: Row, *scale: Column) -> dict[str, Column]:
    *box, score, label, angle = row
    return _parse_row(xp, (*box, angle, score, label), *scale)


def _mask_score(xp: Namespace, score: Column, threshold: Column) -> Column:
    return xp.where(score > threshold, score, math.nan)


def _get_scale(normalized: bool, input_size: Size | None) -> tuple[float, float]:
    if bool(normalized) == (input_size is None):
        raise TypeError(
            "input_size is required with normalized=True or version 'yolox', and unused otherwise; "
            f"got input_size={input_size!r} and normalized={normalized}"
        )
    return check.validate_size("input_size", input_size) if normalized else (1.0, 1.0)


def _get_yolox_priors(
    output: Array, normalized: bool, input_size: Size | None, strides: Strides
) -> Array:
    if input_size is None or normalized:
        raise TypeError(
            "version 'yolox' requires input_size and normalized=False to decode its raw boxes, got "
            f"input_size={input_size!r} and normalized={normalized}"
        )
    version, cells = resolve_version("yolox", None, strides)
    priors = create_head(version, cells, check.validate_size("input_size", input_size)).get_priors(
        output
    )
    if priors.shape[0] != output.shape[1]:
        raise ValueError(
            f"output must have {priors.shape[0]} rows for input_size {input_size} and strides "
            f"{cells.strides}, got {output.shape[1]}"
        )
    return priors


def _validate_shape(
    output: Array, version: str, class_count: int, extra: int, oriented: bool
) -> None:
    channels_first = _CHANNELS_FIRST[version]
    channel_count = (4 if channels_first else 5) + class_count + extra + oriented
    if output.ndim == 3 and output.shape[1 if channels_first else 2] == channel_count:
        return
    expected = f"(B, {channel_count}, N)" if channels_first else f"(B, N, {channel_count})"
    parts = ["4 for the box", *["objectness"] * (not channels_first), f"num_classes={class_count}"]
    is_end_to_end = output.ndim == 3 and output.shape[2] == 6 + extra + oriented
    raise ValueError(
        f"output must have shape {expected} for version {version!r} ({', '.join(parts)}, "
        f"extra={extra}{', the angle' * oriented}), got {tuple(output.shape)}"
        + ". The rows of an end-to-end export go to yolo.parse_detections"
        * is_end_to_end
    )


def _reject_end_to_end_rows(table: Array) -> None:
    """Distinguish ``box, score, class`` from one class's ``box, objectness, probability``."""
    if (row_count := table.shape[1]) > _MAX_END_TO_END_ROWS:
        return
    is_end_to_end = row_count == _END_TO_END_ROWS  # no multiple of the 21 cells of three levels
    if can_read_values(table):
        values = to_numpy(table)
        labels = values[..., 5][values[..., 4] > 0]
        are_integers = labels.size > 0 and (labels == np.floor(labels)).all()
        is_end_to_end = are_integers and (is_end_to_end or (labels != 1).any())
    if is_end_to_end:
        raise ValueError(
            f"output of shape {tuple(table.shape)} holds the rows of an end-to-end export (box, "
            "score, class), not objectness and a class probability: use yolo.parse_detections"
        )


def _validate_candidates(
    name: str, candidates: Candidates, scale: tuple[float, float], *, scaled: bool = False
) -> None:
    """Check the scale of the best score of each image and, for normalized boxes, of its box."""
    if not (candidates.scores.shape[1] and can_read_values(candidates.scores)):
        return
    if (score := max(to_numpy(candidates.scores)[:, 0].tolist(), default=0)) > _MAX_PROBABILITY:
        raise ValueError(
            f"{name} must hold scores from 0 to 1, got {score:g}. Dequantize a quantized export, "
            "pass a raw head's logits to yolo.decode, and check the version and layout"
        )
    if scale != (1.0, 1.0):
        x = to_numpy(candidates.rows[:, 0, 0]).max(initial=0) / (scale[1] if scaled else 1)
        if x > _MAX_NORMALIZED_CENTER:
            raise ValueError(f"normalized=True requires boxes from 0 to 1 in {name}, got x={x:g}")


def _validate_classes(rows: Array, class_count: float) -> None:
    labels = rows[..., 5][(rows[..., 4] > 0) & np.isfinite(rows[..., 5])]
    if len(invalid := labels[(labels != np.floor(labels)) | (labels < 0)]):
        raise ValueError(
            f"rows must hold class indices in column 5, got {invalid[0]:g}. An output with a score "
            "for each class goes to yolo.detect"
        )
    if len(invalid := labels[labels >= class_count]):
        raise ValueError(
            f"score_threshold must have one entry per class, got {class_count} entries for rows "
            f"with class {invalid[0]:g}"
        )
