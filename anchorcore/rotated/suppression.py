"""Non-maximum suppression of rotated boxes, for one image or a detector's batch."""

from collections.abc import Sequence

from anchorcore.detection import Detections, create_options, detect_boxes, prepare_detection_inputs
from anchorcore.rotated.overlap import Kind, get_overlap_formula
from anchorcore.suppression import prepare_scored_boxes, suppress_boxes
from anchorcore_backends.arrays import Array
from anchorcore_backends.dispatch import untraceable


@untraceable
def nms(
    boxes: Array,
    scores: Array,
    iou_threshold: float,
    *,
    labels: Array | None = None,
    score_threshold: float | None = None,
    max_output: int | None = None,
    kind: Kind = "iou",
) -> Array:
    """Run `anchorcore.nms` on ``(N, 5)`` rotated boxes, with the overlap that `kind` names.

    Ties go to the lower index. The result's length depends on the data, so this synchronizes a GPU.

    Returns:
        ``(K,)`` indices of the kept boxes, best first.

    Examples:
        >>> boxes = [[0, 0, 40, 4, 0.8], [1, 1, 40, 4, 0.8], [0, 0, 40, 4, -0.8]]
        >>> ac.rotated.nms(boxes, [0.8, 0.9, 0.7], 0.5)
        array([1, 2])
    """
    rows = prepare_scored_boxes(boxes, scores, labels, 5)
    return suppress_boxes(
        get_overlap_formula(kind), *rows, iou_threshold, score_threshold, max_output
    )


def detect(
    boxes: Array,
    scores: Array,
    *,
    score_threshold: float | Sequence[float] | Array = 0.25,
    iou_threshold: float = 0.45,
    max_detections: int = 300,
    max_candidates: int | None = None,
    multi_label: bool = False,
    class_agnostic: bool = False,
    kind: Kind = "iou",
) -> Detections:
    """Run `anchorcore.detect` on ``(B, N, 5)`` rotated boxes, with the overlap that `kind` names.

    Returns:
        `Detections` whose boxes are ``(B, max_detections, 5)``.

    Examples:
        >>> boxes = [[[0, 0, 40, 4, 0.8], [1, 1, 40, 4, 0.8], [0, 0, 40, 4, -0.8]]]
        >>> found = ac.rotated.detect(boxes, [[[0.8], [0.9], [0.7]]])
        >>> found.boxes.shape, found[0].index
        ((1, 300, 5), array([1, 2]))
    """
    overlap = get_overlap_formula(kind)
    options = create_options(
        overlap, iou_threshold, max_detections, max_candidates, multi_label, class_agnostic
    )
    inputs = prepare_detection_inputs(boxes, scores, score_threshold, 5)
    return Detections(*detect_boxes(*inputs, options))
