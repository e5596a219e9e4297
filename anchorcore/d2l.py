"""The box functions of "Dive into Deep Learning", with the book's signatures and layouts.

They take any library's arrays. Only the three that draw need matplotlib, and so does ``d2l.plt``.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from anchorcore import _checks as check
from anchorcore import formulas, suppression
from anchorcore.anchors.grid import Level, create_level_boxes
from anchorcore.anchors.levels import parse_grid
from anchorcore.anchors.per_pixel_generator import compute_pixel_shapes
from anchorcore.assign.greedy_assigner import find_greedy_pairs, greedy
from anchorcore.assign.inputs import as_object_sets, pad_image_list
from anchorcore.assign.max_iou_assigner import select_object
from anchorcore.assign.regions import mask_row
from anchorcore.assign.validation import Objects, estimate_extent, validate_objects
from anchorcore.boxes import convert
from anchorcore.coders.delta import Delta, compute_deltas
from anchorcore.overlap import iou, prepare_aligned_rows
from anchorcore_backends import primitives
from anchorcore_backends.arrays import (
    Array,
    arange,
    as_floats,
    get_namespace,
    is_array,
    to_numpy,
)
from anchorcore_backends.compiler.formula import Column, Namespace, Row, Table
from anchorcore_backends.dispatch import planned_composite

if TYPE_CHECKING:
    from anchorcore.plot.artists import Axes, Rectangle

_WEIGHTS = (10.0, 10.0, 5.0, 5.0)
_EPS = 1e-6
_POSITIVE_IOU = 0.5
# The book has no limit. This one only keeps sizes finite: it is a factor of 485 million.
_CODER = Delta(weights=_WEIGHTS, max_log_ratio=20)


def box_corner_to_center(boxes: Array) -> Array:
    """Convert ``(..., 4)`` corners to ``(cx, cy, width, height)``."""
    return convert(boxes, "xyxy", "cxcywh")


def box_center_to_corner(boxes: Array) -> Array:
    """Convert ``(..., 4)`` boxes of ``(cx, cy, width, height)`` to corners."""
    return convert(boxes, "cxcywh", "xyxy")


def multibox_prior(
    data: Array, sizes: float | Sequence[float], ratios: float | Sequence[float]
) -> Array:
    """Return the ``(1, N, 4)`` anchors of `anchors.per_pixel`, as fractions of the image.

    Of `data`, ``(..., H, W)``, only the shape, library, device and precision are used.

    Examples:
        >>> ac.d2l.multibox_prior(np.zeros((1, 3, 1, 2)), sizes=0.5, ratios=1)
        array([[[0.125, 0.25 , 0.375, 0.75 ],
                [0.625, 0.25 , 0.875, 0.75 ]]])
    """
    if not is_array(data) or data.ndim < 2:
        got = tuple(data.shape) if is_array(data) else type(data).__name__
        raise ValueError(f"data must be an array of shape (..., H, W), got {got}")
    height, width = parse_grid("the last two axes of data", data.shape[-2:])
    wh = compute_pixel_shapes(sizes, ratios) * (height / width, 1)
    level = Level(0, (height, width), len(wh), (1 / height, 1 / width))
    return create_level_boxes(level, wh, like=data)[None, ...]


def box_iou(boxes1: Array, boxes2: Array) -> Array:
    """Return the ``(N, M)`` IoU of two sets. A single ``(4,)`` box counts as a set of one."""
    return iou(*_as_box_sets(boxes1=boxes1, boxes2=boxes2))


def assign_anchor_to_bbox(
    ground_truth: Array, anchors: Array, device: object = None, iou_threshold: float = 0.5
) -> Array:
    """Return each anchor's object by `assign.greedy`, or -1, as ``(N,)``.

    `device` is not needed: the result lies where the arguments do.

    Examples:
        >>> ac.d2l.assign_anchor_to_bbox([0, 0, 10, 10], [[0, 0, 10, 10], [0, 0, 10, 4]], None, 0.3)
        array([0, 0])
    """
    ground_truth, anchors = _as_box_sets(ground_truth=ground_truth, anchors=anchors)
    threshold = check.validate_number("iou_threshold", iou_threshold, 0, 1)
    return greedy(anchors, ground_truth, positive=threshold).index


def offset_boxes(anchors: Array, assigned_bb: Array, eps: float = _EPS) -> Array:
    """Encode ``(..., 4)`` boxes with weights 10, 10, 5, 5, adding `eps` to the ratios of sizes."""
    rows = prepare_aligned_rows(assigned_bb=assigned_bb, anchors=anchors)
    return primitives.map_rows(
        _encode_offsets, *rows, values=[check.validate_number("eps", eps, 0)]
    )


def _encode_offsets(xp: Namespace, box: Row, anchor: Row, eps: Column) -> Row:
    (w, h), (aw, ah) = formulas.size(xp, box), formulas.size(xp, anchor)
    deltas = compute_deltas(xp, box, (w + eps * aw, h + eps * ah), anchor)
    return tuple(delta * weight for delta, weight in zip(deltas, _WEIGHTS, strict=True))


def multibox_target(anchors: Array, labels: Array | Sequence[Array]) -> tuple[Array, Array, Array]:
    """Return the training targets of a batch.

    Args:
        anchors: ``(1, N, 4)`` or ``(N, 4)``.
        labels: ``(B, G, 5)`` rows of a class and a box, with class -1 for padding; or a list with
            the rows of each image.

    Returns:
        ``(B, 4N)`` offsets; their ``(B, 4N)`` mask of ones and zeros; and ``(B, N)`` classes,
        which are 0 for the background and otherwise one more than the label.

    Examples:
        >>> ac.d2l.multibox_target([[[0, 0, 5, 5], [5, 0, 10, 5]]], [[[2, 6, 0, 11, 5]]])[1:]
        (array([[0., 0., 0., 0., 1., 1., 1., 1.]]), array([[0, 3]]))
    """
    anchors, labels = as_floats(anchors=anchors, labels=pad_image_list("labels", labels, -1, 5))
    anchors = _as_shared_anchors(anchors)
    if labels.shape[1:] != (0,) and (labels.ndim != 3 or labels.shape[2] != 5):
        raise ValueError(f"labels must have shape (B, G, 5), got {tuple(labels.shape)}")
    labels = as_object_sets("labels", labels, 5)
    if extent := estimate_extent(anchors):
        validate_objects(Objects(labels[..., 1:], 1, labels[..., 0]), extent=extent, name="labels")
    return _compute_targets(anchors, labels)


@planned_composite
def _compute_targets(anchors: Array, labels: Array) -> tuple[Array, Array, Array]:
    best, paired_object = find_greedy_pairs(anchors, primitives.defer_map(_get_object_box, labels))
    values = Table(labels, 2), *best, paired_object, _POSITIVE_IOU, _EPS
    result = primitives.map_rows(_compute_target, anchors, values=values)
    xp, shape = get_namespace(anchors), (labels.shape[0], 4 * anchors.shape[0])
    return xp.reshape(result["offsets"], shape), xp.reshape(result["mask"], shape), result["class"]


def _get_object_box(xp: Namespace, row: Row) -> Row:
    label, *box = row
    return mask_row(xp, tuple(box), label >= 0)


def _compute_target(
    xp: Namespace,
    anchor: Row,
    labels: Any,
    iou: Column,
    best_object: Column,
    paired_object: Column,
    positive: Column,
    eps: Column,
) -> dict[str, Any]:
    index = select_object(xp, iou, best_object, paired_object, positive)
    (label, *box), is_positive = labels.get_row(index), index >= 0
    codes = _encode_offsets(xp, tuple(box), anchor, eps)
    return {
        "offsets": tuple(xp.where(is_positive, code, 0.0) for code in codes),
        "mask": (xp.astype(is_positive, iou.dtype),) * 4,
        "class": xp.where(is_positive, xp.astype(label, xp.int64) + 1, 0),
    }


def offset_inverse(anchors: Array, offset_preds: Array) -> Array:
    """Undo `offset_boxes`."""
    anchors, offset_preds = prepare_aligned_rows(anchors=anchors, offset_preds=offset_preds)
    return _CODER.decode(offset_preds, anchors=anchors)


def nms(boxes: Array, scores: Array, iou_threshold: float) -> Array:
    """Return the indices of the boxes that `anchorcore.nms` keeps, best first."""
    return suppression.nms(boxes, scores, iou_threshold)


def multibox_detection(
    cls_probs: Array,
    offset_preds: Array,
    anchors: Array,
    nms_threshold: float = 0.5,
    pos_threshold: float = 0.009999999,
) -> Array:
    """Decode a batch and suppress across classes, keeping a row for every anchor.

    Args:
        cls_probs: ``(B, 1 + C, N)``, with the background first.
        offset_preds: ``(B, 4N)`` or ``(B, N, 4)``.
        anchors: ``(1, N, 4)`` or ``(N, 4)``.
        nms_threshold: A box is suppressed when its IoU with a kept one is above this.
        pos_threshold: Rows that score below this get class -1, and one minus their score.

    Returns:
        ``(B, N, 6)`` rows of class, score and box: the kept by falling score, then the suppressed
        in the anchors' order, with class -1.

    Examples:
        >>> anchors, probs = [[[0, 0, 8, 8], [0, 0, 8, 9]]], [[[0.4, 0.1], [0.6, 0.9]]]
        >>> ac.d2l.multibox_detection(probs, np.zeros((1, 8)), anchors)
        array([[[ 0. ,  0.9,  0. ,  0. ,  8. ,  9. ],
                [-1. ,  0.6,  0. ,  0. ,  8. ,  8. ]]])
    """
    probs, codes, anchors = as_floats(
        cls_probs=cls_probs, offset_preds=offset_preds, anchors=anchors
    )
    xp, anchors = get_namespace(probs), _as_shared_anchors(anchors)
    count = anchors.shape[0]
    if probs.ndim != 3 or probs.shape[1] < 2 or probs.shape[2] != count:
        raise ValueError(f"cls_probs must have shape (B, 1 + C, {count}), got {tuple(probs.shape)}")
    shape = (probs.shape[0], count, 4)
    if tuple(codes.shape) != shape:
        check.validate_shape("offset_preds", codes, (shape[0], 4 * count), "four per anchor")
    overlap = check.validate_number("nms_threshold", nms_threshold, 0, 1)
    min_score = check.validate_number("pos_threshold", pos_threshold)

    boxes = _CODER.decode(xp.reshape(codes, shape), anchors=anchors)
    scores, classes = xp.max(probs[:, 1:, :], axis=1), xp.argmax(probs[:, 1:, :], axis=1)
    kept = primitives.suppress_rows(formulas.iou, boxes, scores, threshold=overlap, padded=True)
    rank = primitives.scatter_reduce(arange(count, kept), kept, count, "min", count)
    rows = primitives.map_rows(
        _format_detection, boxes, values=[scores, classes, rank < count, min_score]
    )
    return primitives.gather_rows(rows, xp.argsort(rank, axis=1, stable=True))


def _format_detection(
    xp: Namespace, box: Row, score: Column, label: Column, kept: Column, min_score: Column
) -> Row:
    label = xp.where(kept & (score >= min_score), xp.astype(label, score.dtype), -1.0)
    return label, xp.where(score < min_score, 1 - score, score), *box


def _as_box_sets(**named: Array) -> list[Array]:
    rows = [check.validate_rows(name, x) for name, x in zip(named, as_floats(**named), strict=True)]
    return [x[None, ...] if x.ndim == 1 else x for x in rows]


def _as_shared_anchors(anchors: Array) -> Array:
    """Return the ``(N, 4)`` anchors that all images share."""
    has_batch_axis = anchors.ndim == 3 and anchors.shape[0] == 1
    return check.validate_unbatched_rows("anchors", anchors[0, ...] if has_batch_axis else anchors)


def bbox_to_rect(bbox: Array, color: Any) -> "Rectangle":
    """Return one box as an unfilled matplotlib rectangle."""
    from anchorcore.plot import artists

    box = to_numpy(bbox)
    check.validate_shape("bbox", box, (4,), "the corners of one box")
    x, y, width, height = convert(box, "xyxy", "xywh").tolist()
    return artists.Rectangle((x, y), width, height, fill=False, edgecolor=color, linewidth=2)


def show_bboxes(axes: "Axes", bboxes: Array, labels: Any = None, colors: Any = None) -> None:
    """Draw boxes in `colors`, which repeat, and caption as many as there are `labels`.

    `bboxes` is ``(N, 4)``, one box, or a list of boxes. One label or color needs no list.
    """
    from anchorcore.plot import artists

    labels, colors = _as_list(labels), _as_list(colors) or list("bgrmc")
    rows = [to_numpy(box) for box in bboxes] if isinstance(bboxes, Sequence) else to_numpy(bboxes)
    for number, box in enumerate(
        check.validate_unbatched_rows("bboxes", *_as_box_sets(bboxes=rows))
    ):
        color = colors[number % len(colors)]
        axes.add_patch(bbox_to_rect(box, color))
        if number < len(labels):
            text = str(labels[number])
            artists.draw_caption(
                axes, box[0], box[1], text, color, ha="center", va="center", fontsize=9
            )


def _as_list(values: Any) -> list[Any]:
    values = to_numpy(values).tolist() if is_array(values) else values
    return list(values) if isinstance(values, list | tuple) else [] if values is None else [values]


def set_figsize(figsize: tuple[float, float] = (3.5, 2.5)) -> None:
    """Set the size, in inches, of matplotlib's next figures."""
    from anchorcore.plot import artists

    artists.pyplot.rcParams["figure.figsize"] = figsize


def __getattr__(name: str) -> object:
    if name != "plt":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from anchorcore.plot import artists

    return artists.pyplot
