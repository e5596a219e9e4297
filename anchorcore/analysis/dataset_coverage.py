"""`coverage`: a detector's assignment, run over a whole dataset."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from anchorcore import _checks as check
from anchorcore.analysis.assigners import ASSIGNERS, Assigner, Counts
from anchorcore.analysis.layout import Layout
from anchorcore.analysis.results import Coverage
from anchorcore.analysis.shapes import (
    compute_best_shape_iou,
    compute_ratio_metrics,
    validate_max_ratio,
)
from anchorcore.anchors.grid import Anchors
from anchorcore.files.labels import Labels, Resize
from anchorcore.yolo.anchor_set import AnchorSet
from anchorcore_backends.arrays import Array

#: Anchors in a batch, over all its images. Larger batches are no faster.
_BATCH_ANCHORS = 400_000
_BATCH_IMAGES = 256
#: Feature pyramid networks pad their input to a multiple of this.
SIZE_DIVISOR = 32


def coverage(
    data: Labels,
    anchors: AnchorSet | Anchors | Array | Callable[[tuple[int, int]], Anchors],
    *,
    assigner: Assigner,
    input_size: int | Sequence[int],
    resize: Resize = "letterbox",
    crowds: Literal["drop", "ignore"] = "drop",
    progress: Callable[[int, int], object] | None = None,
    **options: Any,
) -> Coverage:
    """Run an assigner over a whole dataset, and find the objects that get no anchor.

    Each image is resized once, without augmentation. An empty box is missed by every assigner. It
    runs on the host, a few images at a time.

    Args:
        data: From `read_labels`.
        anchors: A `yolo.AnchorSet`, `Anchors` made for `input_size`, or ``(N, 4)`` corners in
            pixels, of any library. YOLO's rules need the first, and ATSS and FCOS need levels.
            It may also be a function from an input's ``(height, width)`` to its `Anchors`.
        assigner: ``"max_iou"``, ``"atss"`` or ``"fcos"`` of `assign`; ``"yolov3"`` or
            ``"yolov5"``, for `yolo.assign_v3` and `yolo.assign_v5`; or ``"task_aligned"``, whose
            positives depend on predictions, so that its candidate points are counted instead.
        input_size: ``(height, width)`` of the network's input, or one number for a square.
        resize: As in `Labels.resized`. With ``"shortest_edge"``, each image is padded to a
            multiple of 32 and gets its own anchors, so `anchors` must be a function.
        crowds: Crowd regions are never objects, and take no anchor from an object. So ``"drop"``
            and ``"ignore"`` give the same counts.
        progress: Called with the completed and total counts of images that have objects.
        **options: Go to the assigner, such as ``positive=0.7`` or ``rescue="anchor"``. YOLOv5's
            ``max_ratio`` is also the limit of the best possible recall, which is otherwise 4.

    Examples:
        >>> boxes = [[10, 10, 42, 42], [50, 50, 51, 51]]
        >>> data = ac.Labels(boxes=boxes, labels=[0, 0], image_index=[0, 0], image_sizes=[[64, 64]])
        >>> anchors = ac.yolo.AnchorSet([[30, 30]], strides=[16])
        >>> result = ac.coverage(data, anchors, assigner="yolov5", input_size=64)
        >>> result, result.positives
        (Coverage(objects=2, missed=1, rescued=0), array([3, 0]))
    """
    if not isinstance(data, Labels):
        raise TypeError(f"data must be Labels, as read_labels gives, got {data!r:.60}")
    count_batch = check.get_option("assigner", assigner, ASSIGNERS)
    check.get_option("crowds", crowds, dict.fromkeys(["drop", "ignore"]))
    max_ratio = validate_max_ratio("max_ratio", options.get("max_ratio", 4.0))
    data = data.resized(input_size, resize=resize)
    input_sizes = data.image_sizes
    if resize == "shortest_edge":
        if not callable(anchors):
            raise TypeError(
                'anchors must be a function of (height, width) if resize="shortest_edge", since '
                f"the input size varies, got {anchors!r:.60}"
            )
        input_sizes = -(-input_sizes // SIZE_DIVISOR) * SIZE_DIVISOR
        input_size = input_sizes.max(axis=0, initial=SIZE_DIVISOR).tolist()

    def create_layout(size: int | Sequence[int]) -> Layout:
        height, width = check.validate_size("input_size", size)
        grid = anchors((int(height), int(width))) if callable(anchors) else anchors
        return Layout.from_anchors(grid, (height, width))

    layout = create_layout(input_size)
    counts = Counts(
        level_positives=np.zeros((len(data.boxes), layout.num_levels), np.int64),
        anchor_positives=np.zeros(len(layout.boxes), np.int64),
        is_regular=np.zeros_like(data.crowd),
    )
    count_batch(counts, layout, data.batch([]), **options)  # validates the options
    objects, wh = np.flatnonzero(~data.crowd), data.box_wh(None)
    object_images, compares_shapes = data.image_index[objects], assigner.startswith("yolo")
    object_counts = np.bincount(object_images, minlength=data.num_images)
    best_iou = (
        compute_best_shape_iou(wh, layout.wh) if compares_shapes else np.zeros(len(wh), wh.dtype)
    )
    completed, total = 0, int(np.count_nonzero(object_counts))
    size_keys = np.ravel_multi_index(input_sizes.T, input_sizes.max(axis=0, initial=0) + 1)
    for key in np.unique(size_keys[object_counts > 0]):
        has_size = size_keys == key
        size = input_sizes[has_size.argmax()].tolist()
        size_layout = layout if tuple(size) == layout.input_size else create_layout(size)
        size_counts = counts._replace(anchor_positives=np.zeros(len(size_layout.boxes), np.int64))
        for images in _split_batches(object_counts * has_size, len(size_layout.boxes)):
            count_batch(size_counts, size_layout, data.batch(images), **options)
            completed += len(images)
            if progress:
                progress(completed, total)
        indices = slice(None) if size_layout is layout else size_layout.map_indices(layout)
        counts.anchor_positives[indices] += size_counts.anchor_positives
        if not compares_shapes:
            rows = has_size[object_images]
            best_iou[rows] = size_layout.compute_best_iou(data.boxes[objects[rows]])

    recall, anchors_above_threshold, fitness = compute_ratio_metrics(wh, layout.wh, max_ratio)
    return Coverage(
        data=data,
        object_index=objects,
        wh=wh,
        level_positives=counts.level_positives[objects],
        rescued=(counts.level_positives.any(axis=1) & ~counts.is_regular)[objects],
        best_iou=best_iou,
        anchor_positives=counts.anchor_positives,
        best_possible_recall=recall,
        anchors_above_threshold=anchors_above_threshold,
        fitness=fitness,
        layout=layout,
    )


def _split_batches(object_counts: Array, anchor_count: int) -> Iterator[Array]:
    """Batch the images that have objects, sorted by object count to minimize padding."""
    order = np.argsort(object_counts, kind="stable")
    order = order[object_counts[order] > 0]
    batch_size = min(max(_BATCH_ANCHORS // anchor_count, 2), _BATCH_IMAGES)
    # glibc retains freed memory only up to twice the largest freed block below 32 MB. Without
    # this untouched allocation, every batch page-faults its arrays again and takes 4x the time.
    np.empty(30 << 20, np.uint8)
    for start in range(0, len(order), batch_size):
        yield order[start : start + batch_size]
