"""The main job on real labels: anchors, assignment, targets, loss, gradient, decoding and NMS."""

import numpy as np
import pytest

import anchorcore as ac
from tests.backends import BACKENDS, KERNEL_BACKENDS

torch = pytest.importorskip("torch")

COMPILED_BACKENDS = [
    backend
    for backend in dict.fromkeys(BACKENDS + KERNEL_BACKENDS)
    if backend.library in ("torch", "cuda") and backend.engine in ("numba", "triton")
]
CODER = ac.coders.Delta(weights=(1, 1, 1, 1))


def run_main_job(boxes, labels, size):
    anchors = ac.anchors.retinanet(size, convention="torchvision", like=boxes[0])
    match = ac.assign.max_iou(anchors, boxes)
    targets = match.targets(boxes, labels, coder=CODER, background=-1)
    corners = match.targets(boxes, labels, coder=None, background=-1).boxes
    deltas = (targets.boxes * 0.9 + 0.01).requires_grad_()
    decoded = CODER.decode(deltas, anchors=anchors)
    loss = (ac.iou_loss(decoded, corners, kind="ciou") * targets.box_mask).sum()
    (gradient,) = torch.autograd.grad(loss, deltas)
    scores = (match.quality * targets.box_mask)[..., None]
    found = ac.detect(decoded.detach(), scores, score_threshold=0.5, max_detections=50)
    return match.index, targets.labels, loss, gradient, found.index, found.boxes


@pytest.mark.slow
@pytest.mark.parametrize("backend", COMPILED_BACKENDS, ids=str)
def test_compiled_engines_agree_with_the_array_engine_on_coco(backend, data):
    is_interpreted = (backend.library, backend.engine) == ("torch", "triton")
    image_count, size = (2, 128) if is_interpreted else (32, 640)
    truth = dict(np.load(data / "gt" / "coco_val.npz"))
    rows = [truth["image_index"] == image for image in range(image_count)]
    boxes = [truth["boxes"][x] * np.float32(size / 640) for x in rows]
    labels = [truth["labels"][x].astype(np.int64) for x in rows]
    with ac.engine("array"):
        expected = run_main_job(*([*map(torch.from_numpy, x)] for x in (boxes, labels)), size)
    assert (expected[4] >= 0).any()
    objects = [[*map(backend, x)] for x in (boxes, labels)]
    if is_interpreted:
        with ac.engine("triton"):
            actual = run_main_job(*objects, size)
    else:
        actual = run_main_job(*objects, size)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-3, check_device=False)
