"""pycocotools, and the published rules of VOC and DOTA written out naively."""

import contextlib
import io

import numpy as np
import pytest


def create_coco_documents(detections, ground_truth, decimals=None):
    """Return the contents of a COCO results file and of its annotation file."""

    def list_rows(data, **columns):
        boxes = data.exact_boxes if decimals is None else data.exact_boxes.round(decimals)
        image_ids = np.array(data.image_ids)[data.image_index]
        columns |= {"image_id": image_ids, "category_id": data.labels + 1, "bbox": boxes}
        rows = zip(*(x.tolist() for x in columns.values()), strict=True)
        return [dict(zip(columns, row, strict=True)) for row in rows]

    ids = np.arange(len(ground_truth.boxes)) + 1  # pycocotools cannot match the id 0
    crowd = ground_truth.crowd.astype(int)
    return list_rows(detections, score=detections.exact_scores), {
        "images": [{"id": x, "width": 999, "height": 999} for x in ground_truth.image_ids],
        "categories": [{"id": i, "name": x} for i, x in enumerate(ground_truth.class_names, 1)],
        "annotations": list_rows(ground_truth, id=ids, iscrowd=crowd, area=ground_truth.areas),
    }


def run_pycocotools(results, annotations, **params):
    """Return `stats`, `precision` and `recall`, with NaN for -1."""
    coco = pytest.importorskip("pycocotools.coco")
    cocoeval = pytest.importorskip("pycocotools.cocoeval")
    with contextlib.redirect_stdout(io.StringIO()):
        ground_truth = coco.COCO()
        ground_truth.dataset = annotations
        ground_truth.createIndex()
        evaluation = cocoeval.COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
        vars(evaluation.params).update(params)
        evaluation.evaluate()
        evaluation.accumulate()
        evaluation.summarize()
    arrays = {name: evaluation.eval[name] for name in ("precision", "recall")}
    arrays["stats"] = evaluation.stats
    return {name: np.where(x == -1, np.nan, x) for name, x in arrays.items()}


def compute_polygon_iou(first, second):
    shapely = pytest.importorskip("shapely")
    first, second = shapely.Polygon(first), shapely.Polygon(second)
    shared = first.intersection(second).area
    return shared / (first.area + second.area - shared)


def compute_box_iou(first, second):
    sides = np.maximum(np.minimum(first[2:], second[2:]) - np.maximum(first[:2], second[:2]), 0)
    areas = [np.prod(box[2:] - box[:2]) for box in (first, second)]
    return sides.prod() / (sum(areas) - sides.prod())


def list_voc_outcomes(detections, ground_truth, label, threshold=0.5, is_strict=False):
    """Return the score and the correctness of a class's detections, and its number of objects."""
    is_ignored = ground_truth.difficult | ground_truth.crowd
    is_rotated = ground_truth.quads is not None
    compute_iou = compute_polygon_iou if is_rotated else compute_box_iou
    shapes = [
        (x.quads if is_rotated else x.boxes).astype(float) for x in (detections, ground_truth)
    ]
    found, outcomes = set(), []
    for row in sorted(
        np.flatnonzero(detections.labels == label),
        key=lambda i: (-detections.scores[i], detections.image_ids[detections.image_index[i]]),
    ):
        is_same_image = ground_truth.image_index == detections.image_index[row]
        candidates = np.flatnonzero(is_same_image & (ground_truth.labels == label))
        overlaps = [compute_iou(shapes[0][row], shapes[1][other]) for other in candidates]
        overlap = max(overlaps, default=-1)
        if overlap < threshold or (is_strict and overlap == threshold):
            outcomes.append((detections.exact_scores[row], False))
        elif not is_ignored[best := candidates[np.argmax(overlaps)]]:
            outcomes.append((detections.exact_scores[row], best not in found))
            found.add(best)
    return outcomes, np.count_nonzero((ground_truth.labels == label) & ~is_ignored)


def compute_voc_ap(detections, ground_truth, label, protocol, threshold=0.5):
    outcomes, object_count = list_voc_outcomes(
        detections, ground_truth, label, threshold, protocol == "dota"
    )
    if object_count == 0:
        return np.nan
    hits = np.cumsum([is_correct for _, is_correct in outcomes])
    precision, recall = hits / np.arange(1, len(hits) + 1), hits / object_count
    is_exact = protocol == "voc12"
    levels = np.arange(1, object_count + 1) / object_count if is_exact else np.arange(0, 1.1, 0.1)
    return np.mean([precision[recall >= level].max(initial=0) for level in levels])
