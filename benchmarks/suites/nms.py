"""Greedy suppression, on synthetic, degenerate and real candidates."""

from functools import partial

import numpy as np
import torch
from torchvision import ops

import anchorcore as ac
from benchmarks import inputs
from benchmarks.harness import Case, Peer
from benchmarks.peers import import_peer

ONNX_MODEL = """
<ir_version: 10, opset_import: ["" : 21]>
nms (float[1, N, 4] boxes, float[1, 1, N] scores, int64[1] limit, float[1] threshold)
    => (int64[K, 3] kept) { kept = NonMaxSuppression(boxes, scores, limit, threshold) }
"""
#: With more boxes, the quadratic peers take seconds and are far from the fastest.
MAX_QUADRATIC_COUNT = 6000


def bind_onnx_runtime(boxes, scores, threshold):
    """Return a call of ONNX Runtime's operator on boxes of one class, or None."""
    runtime, parser = import_peer("onnxruntime"), import_peer("onnx.parser")
    if not (runtime and parser):
        return None
    session = runtime.InferenceSession(parser.parse_model(ONNX_MODEL).SerializeToString())
    feeds = {"boxes": boxes[None], "scores": scores[None, None]}
    feeds |= {"limit": np.int64([len(boxes)]), "threshold": np.float32([threshold])}
    return lambda: session.run(None, feeds)[0][:, 2]


def create_peers(boxes, scores, labels, threshold):
    def assert_similar(ours, theirs):
        """Peers order tied scores arbitrarily, and round IoU differently."""
        tie_fraction = 1 - len(np.unique(scores)) / len(scores)
        difference_count = len(np.setxor1d(ours, np.asarray(theirs)))
        assert difference_count <= len(ours) * (0.002 + 0.1 * tie_fraction), difference_count

    # A peer without classes gets boxes with an offset for each class, computed beforehand.
    shifted = boxes if labels is None else boxes + np.float32(labels[:, None] * np.ptp(boxes))
    float64_scores, grouping = scores.astype(np.float64), () if labels is None else (labels,)
    tensors = [torch.from_numpy(x) for x in (boxes, scores, *grouping)]
    calls = {"torchvision": partial(ops.batched_nms if grouping else ops.nms, *tensors, threshold)}
    if powerboxes := import_peer("powerboxes"):
        calls["powerboxes"] = partial(powerboxes.nms, shifted, float64_scores, threshold, 0.0)
        calls["powerboxes, R-tree"] = partial(
            powerboxes.rtree_nms, shifted, float64_scores, threshold, 0.0
        )
    if lsnms := import_peer("lsnms"):
        positive = np.float64(boxes) - boxes.min()  # it refuses negative coordinates
        calls["lsnms"] = partial(lsnms.nms, positive, float64_scores, threshold, class_ids=labels)
    if len(boxes) <= MAX_QUADRATIC_COUNT:
        calls["ONNX Runtime"] = bind_onnx_runtime(shifted, scores, threshold)
        if cv2 := import_peer("cv2"):
            function = cv2.dnn.NMSBoxesBatched if grouping else cv2.dnn.NMSBoxes
            xywh = ac.convert(boxes.astype(float), "xyxy", "xywh")
            classes = [x.astype(np.int32) for x in grouping]
            calls["OpenCV"] = partial(function, xywh, scores, *classes, 0.0, threshold)
        if supervision := import_peer("supervision"):
            data = {"index": np.arange(len(boxes))}
            table = supervision.Detections(boxes, confidence=scores, class_id=labels, data=data)
            calls["supervision"] = lambda: table.with_nms(threshold, labels is None).data["index"]
    return {name: Peer(call, assert_similar) for name, call in calls.items() if call}


def create_case(name, boxes, scores, labels=None, threshold=0.5, engine="numba"):
    def run_nms(boxes, scores, labels):
        return ac.nms(boxes, scores, threshold, labels=labels)

    count, peers = len(boxes), create_peers(boxes, scores, labels, threshold)
    floor = 5 if count >= (1000 if "real" in name else 4000) else 2 if count >= 500 else None
    name = f"`nms`, {count:,} {name}, at {threshold}"
    if engine == "array":
        name, floor, peers = f"{name}, without Numba", 1, {"torchvision": peers["torchvision"]}
    return Case(name, run_nms, (boxes, scores, labels), peers, floor, engine)


def create_degenerate_cases(n=5000):
    scores, cells = inputs.generate_clustered_boxes(n)[1], np.stack(np.divmod(np.arange(n), 70), 1)
    disjoint = np.hstack([cells, cells + 0.9]).astype(np.float32)
    yield create_case("identical", np.tile(np.float32([5, 5, 50, 50]), (n, 1)), scores)
    yield create_case("disjoint", disjoint, scores)
    yield create_case(
        "tiny and one huge", np.vstack([disjoint[1:], np.float32([0, 0, 1e6, 1e6])]), scores
    )
    yield create_case(
        "in 2,000 classes", inputs.generate_clustered_boxes(n)[0], scores, np.arange(n) % 2000
    )


def create_real_cases(data):
    faces = np.load(data / "nms/faces_ultraface.npz")
    for i in range(3):
        confident = faces[f"scores_{i}"] > 0.1
        yield create_case(
            "real faces", faces[f"boxes_{i}"][confident], faces[f"scores_{i}"][confident]
        )
    yield create_case("real faces", faces["boxes_0"], faces["scores_0"])
    yield create_case("real faces", faces["boxes_0"], faces["scores_0"], engine="array")
    coco = np.load(data / "nms/coco_yolo_fastestv2.npz")
    for i, threshold in ((4, 0.5), (3, 0.5), (0, 0.3), (0, 0.5), (0, 0.7)):
        arrays = coco[f"boxes_{i}"], coco[f"scores_{i}"], coco[f"labels_{i}"].astype(np.int64)
        yield create_case("real COCO", *arrays, threshold)
    yield create_case("real COCO", *arrays, engine="array")


def cases(data):
    yield create_case("clustered", *inputs.generate_clustered_boxes(100))
    for n in (1000, 4000):
        for threshold in (0.3, 0.5, 0.7):
            yield create_case("clustered", *inputs.generate_clustered_boxes(n), threshold=threshold)
    yield create_case("clustered", *inputs.generate_clustered_boxes(30_000))
    for n in (1000, 5000):
        yield create_case(
            "scattered", inputs.generate_boxes(n), inputs.generate_clustered_boxes(n)[1]
        )
    for n in (5000, 30_000):
        yield create_case("clustered", *inputs.generate_clustered_boxes(n), engine="array")
    yield from create_degenerate_cases()
    if data:
        yield from create_real_cases(data)
