"""From raw heads to boxes and scores, and from boxes back to raw values."""

from collections.abc import Sequence

from anchorcore import _checks as check
from anchorcore.anchors.levels import Size, Strides
from anchorcore.coders.distance import DFL
from anchorcore.yolo.anchor_set import AnchorSet
from anchorcore.yolo.heads import (
    Head,
    Layout,
    create_head,
    is_channel_major,
    read_levels,
    resolve_version,
)
from anchorcore.yolo.versions import VERSIONS
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array, as_floats, as_integers, to_numpy
from anchorcore_backends.compiler.formula import Column, Formula, Namespace
from anchorcore_backends.dispatch import can_read_values

_BOX_CHANNELS = 4


def decode(
    levels: Sequence[Array],
    *,
    version: str,
    anchors: AnchorSet | None = None,
    strides: Strides | None = None,
    layout: Layout = "nchw",
    scale_xy: float | Sequence[float] | None = None,
    reg_max: int | None = None,
    oriented: bool = False,
    activated: bool = False,
    num_classes: int | None = None,
) -> tuple[Array, Array]:
    """Turn a model's raw heads into boxes and class scores, with gradients.

    Args:
        levels: One array of logits per level. Each anchor has F channels: four for the box, the
            objectness and the classes; from v8 on, ``4 * reg_max`` and the classes. Levels
            that disagree on the image size are an error.
        version: ``"v3"``, ``"v4"``, ``"v5"``, ``"v7"``, ``"yolox"``, ``"v8"`` to ``"v12"``,
            or ``"v26"``.
        anchors: The `AnchorSet`, for v3 to v7.
        strides: For the others: one per level, in the heads' order.
        layout: ``"nchw"`` for ``(B, A * F, H, W)``, ``"nhwc"`` for ``(B, H, W, A * F)``, or
            ``"nahwc"`` for ``(B, A, H, W, F)``, which YOLOv5 returns in training.
        scale_xy: The cfg file's ``scale_x_y``, one number or one per level. v4 requires it, and for
            v5 and v7 it is 2 by default.
        reg_max: From v8 on: the number of bins for each side. By default 16, and for v26 1, which
            means that the channel is the distance itself.
        oriented: From v8 on: the last channel is an angle, and boxes are rotated.
        activated: The graph has applied every sigmoid, as exports for NPUs do: to the scores, and
            to the box and angle channels that have one.
        num_classes: Needed only if other channels, such as mask weights, follow the classes.

    Returns:
        ``(B, N, 4)`` corners in input pixels, or ``(B, N, 5)`` rotated boxes, and ``(B, N, C)``
        probabilities, objectness included. Rows are ordered as in `flatten`, and the scores
        need not be contiguous either.

    Examples:
        >>> anchors = ac.yolo.AnchorSet([[20, 10]], strides=[32])
        >>> boxes, scores = ac.yolo.decode([np.zeros((1, 6, 1, 2))], version="v5", anchors=anchors)
        >>> boxes[0], scores[0, :, 0]
        (array([[ 6., 11., 26., 21.],
                [38., 11., 58., 21.]]), array([0.25, 0.25]))
    """
    head, raw = read_levels(levels, *resolve_version(version, anchors, strides), layout)
    bin_count = _get_bin_count(version, reg_max, oriented)
    box_stop, has_objectness = _BOX_CHANNELS * bin_count, head.version.reg_max is None
    class_start = box_stop + has_objectness
    if num_classes is None:
        num_classes = max(raw.shape[2] - class_start - bool(oriented), 1)
    class_stop = class_start + check.validate_count("num_classes", num_classes, 1)
    content = f"boxes and {num_classes} class(es)"
    _require_channels(raw, version, class_stop + bool(oriented), content)
    if activated:
        _validate_activated(raw[:, :1, box_stop:class_stop])
    boxes = _decode_rows(head, raw, scale_xy, bin_count, oriented, activated)

    operands = [raw[..., class_start:class_stop]]
    if has_objectness:
        objectness = raw[..., box_stop:class_start]
        if not activated:
            objectness = primitives.map_rows(_apply_sigmoid, values=[objectness])
        operands.append(objectness)
        formula: Formula = _weight_probability if activated else _weight_logit
    elif activated:
        return boxes, operands[0]
    else:
        formula = _apply_sigmoid
    if is_channel_major(head.version, layout):
        return boxes, primitives.map_rows(formula, values=[x.mT for x in operands]).mT
    return boxes, primitives.map_rows(formula, values=operands)


def decode_boxes(
    levels: Sequence[Array],
    *,
    version: str,
    anchors: AnchorSet | None = None,
    strides: Strides | None = None,
    layout: Layout = "nchw",
    scale_xy: float | Sequence[float] | None = None,
    reg_max: int | None = None,
    oriented: bool = False,
    activated: bool = False,
) -> Array:
    """Return only the boxes of `decode`: for a loss, or for heads that score in their own way.

    Channels after those of the box are not read, an angle aside, and need not be there.

    Examples:
        >>> ac.yolo.decode_boxes([np.zeros((1, 4, 1, 1))], version="yolox", strides=[8])
        array([[[-4., -4.,  4.,  4.]]])
    """
    head, raw = read_levels(levels, *resolve_version(version, anchors, strides), layout)
    bin_count = _get_bin_count(version, reg_max, oriented)
    _require_channels(raw, version, _BOX_CHANNELS * bin_count + bool(oriented), "boxes")
    if activated:
        _validate_activated(raw[:, :1, : head.version.code.sigmoid_count])
    return _decode_rows(head, raw, scale_xy, bin_count, oriented, activated)


def encode(
    boxes: Array,
    *,
    version: str,
    image_size: Size,
    anchors: AnchorSet | None = None,
    strides: Strides | None = None,
    index: Array | None = None,
    scale_xy: float | Sequence[float] | None = None,
    activated: bool = False,
) -> Array:
    """Return the ``(..., 4)`` raw values that `decode` turns into `boxes`.

    A center or size that a sigmoid cannot scales gets the nearest value that it can, and an empty
    box gets finite values. For v8 to v12 see `coders.DFL`.

    Args:
        boxes: ``(..., N, 4)`` corners, one for each row of the head, or ``(..., M, 4)``.
        version: As in `decode`.
        image_size: ``(height, width)`` of the network's input.
        anchors: As in `decode`.
        strides: As in `decode`.
        index: ``(..., M)``: the row of each box, such as `Targets.index`. -1 gives NaN.
        scale_xy: As in `decode`.
        activated: Give each channel that has a sigmoid as it should be after it, from 0 to 1.
            That is what v3's cross-entropy for the center takes.

    Examples:
        >>> head = dict(version="v3", anchors=ac.yolo.AnchorSet([[20, 10]], strides=[32]))
        >>> ac.yolo.encode([[30, 11, 50, 21]], index=[1], image_size=64, activated=True, **head)
        array([[0.25, 0.5 , 0.  , 0.  ]])
    """
    spec, anchors = resolve_version(version, anchors, strides)
    if (spec.reg_max or 1) > 1:
        raise ValueError(f"version {version!r} predicts distributions: encode with coders.DFL")
    head = create_head(spec, anchors, image_size)
    boxes = check.validate_row_set("boxes", as_floats(index, boxes=boxes)[0])
    priors, scales = head.get_priors(boxes), head.get_scale_xy(scale_xy, boxes)
    if index is None:
        check.validate_shape("boxes", boxes, (*boxes.shape[:-2], priors.shape[0], 4), "one per row")
    else:
        index = as_integers("index", index, boxes)
        check.validate_shape("index", index, boxes.shape[:-1], "one per box")
        priors = primitives.gather_rows(priors, index, float("nan"))
        scales = scales if isinstance(scales, float) else primitives.gather_values(scales, index)
    formula = spec.code.encode_activated if activated else spec.code.encode
    return primitives.map_rows(formula, boxes, priors, values=[scales])


def _get_bin_count(version: str, reg_max: int | None, oriented: bool) -> int:
    """Validate the options of distance heads, and return the channels of each box coordinate."""
    if (default := VERSIONS[version].reg_max) is not None:
        return default if reg_max is None else check.validate_count("reg_max", reg_max, 1)
    if oriented:
        raise ValueError(f"oriented=True requires version 'v8' or later, got {version!r}")
    return 1


def _require_channels(raw: Array, version: str, min_count: int, content: str) -> None:
    if raw.shape[2] < min_count:
        has_bins = (VERSIONS[version].reg_max or 1) > 1
        hint = " (YOLO26 has 4 box channels: use version 'v26')" if has_bins else ""
        raise ValueError(
            f"levels must have at least {min_count} channels for each anchor, for the {content} of "
            f"version {version!r}, got {raw.shape[2]}{hint}"
        )


def _validate_activated(sample: Array) -> None:
    """Detect logits in a few rows, since a pass over all class scores would be too slow."""
    if can_read_values(sample):
        values = to_numpy(sample)
        if len(invalid := values[(values < 0) | (values > 1)]):
            raise ValueError(
                f"activated=True requires levels with probabilities from 0 to 1, got {invalid[0]}. "
                "Leave it out for logits, and dequantize integer outputs first"
            )


def _decode_rows(
    head: Head,
    raw: Array,
    scale_xy: float | Sequence[float] | None,
    bin_count: int,
    oriented: bool,
    activated: bool,
) -> Array:
    version, priors, scales = head.version, head.get_priors(raw), head.get_scale_xy(scale_xy, raw)
    codes = raw[..., : _BOX_CHANNELS * bin_count]
    if bin_count > 1:
        codes = DFL(bin_count).distances(codes)
    if oriented:
        formula = version.decode_oriented_activated if activated else version.decode_oriented
        assert formula is not None
        return primitives.map_rows(formula, codes, priors, values=[raw[..., -1]])
    formula = version.code.decode_activated if activated else version.code.decode
    return primitives.map_rows(formula, codes, priors, values=[scales])


def _apply_sigmoid(xp: Namespace, logit: Column) -> Column:
    return xp.sigmoid(logit)


def _weight_logit(xp: Namespace, logit: Column, objectness: Column) -> Column:
    return xp.sigmoid(logit) * objectness


def _weight_probability(_: Namespace, probability: Column, objectness: Column) -> Column:
    return probability * objectness
