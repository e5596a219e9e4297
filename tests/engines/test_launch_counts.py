"""GPU operations of maps, gradients and anchors at real sizes, and the array engine's tiles."""

import numpy as np
import pytest

import anchorcore as ac
from anchorcore_backends import dispatch
from tests.backends import KERNEL_BACKENDS

TORCH_BACKENDS = [backend for backend in KERNEL_BACKENDS if backend.library != "cupy"]
if not TORCH_BACKENDS:
    pytest.skip("needs torch and Triton", allow_module_level=True)

import torch  # noqa: E402

from tests.engines.launches import count_launches  # noqa: E402

STRIDES = (8, 16, 32)


@pytest.fixture(params=TORCH_BACKENDS, ids=str)
def backend(request):
    with ac.engine("triton"):
        yield request.param


def create_differentiable_calls(points):
    turned = ac.rotated.from_xyxy(points.boxes)
    rotated_delta = ac.rotated.Delta(frame="anchor", weights=(1, 1, 1, 1, 1))
    coders = {
        "delta": (4, ac.coders.Delta(weights=(10, 10, 5, 5))),
        "distance": (4, ac.coders.Distance(unit="strides")),
        "dfl": (16, ac.coders.DFL(4)),
        "rotated_dfl": (17, ac.rotated.DFL(4)),
    }
    return {
        "ciou": (4, lambda x: ac.iou_loss(x, points.boxes, kind="ciou")),
        "mean_giou": (4, lambda x: ac.iou_loss(x[0], points.boxes, kind="giou", reduction="mean")),
        "rotated_iou": (5, lambda x: ac.rotated.iou_loss(x, turned, kind="iou")),
        "rotated_delta": (5, lambda x: rotated_delta.decode(x, anchors=turned)),
        **{
            name: (width, lambda x, coder=coder: coder.decode(x, anchors=points))
            for name, (width, coder) in coders.items()
        },
    }


NAMES = sorted(create_differentiable_calls(ac.anchors.points(32, STRIDES)).keys() - {"mean_giou"})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", NAMES)
def test_gradient_takes_one_launch_each_way(backend, name, dtype):
    points = ac.anchors.points(640, STRIDES, like=backend(0.0))
    width, call = create_differentiable_calls(points)[name]
    head = points.boxes.new_ones((16, width, len(points)), dtype=getattr(torch, dtype))
    head.requires_grad_()
    incoming = points.boxes.new_ones(())

    def run_both_passes():
        with torch.autocast(head.device.type):
            result = call(head.mT)
        return torch.autograd.grad(result, head, incoming.expand(result.shape))

    count = count_launches(run_both_passes, stub=True)
    assert (count.total, count.synchronizations) == (2, 0), count


@pytest.mark.parametrize("name", [*NAMES, "mean_giou"])
def test_compiled_gradient_equals_autograd(backend, name):
    points = ac.anchors.points(32, STRIDES, like=backend(np.zeros(1)))
    width, call = create_differentiable_calls(points)[name]
    head = backend(np.random.default_rng(0).uniform(1, 9, (2, len(points), width)))

    def differentiate_twice():
        (first,) = torch.autograd.grad(call(head).square().sum(), head, create_graph=True)
        return first, torch.autograd.grad(first.square().sum(), head)

    head.requires_grad_()
    actual = differentiate_twice()
    with ac.engine("portable"):
        torch.testing.assert_close(actual, differentiate_twice())


GENERATORS = {
    "retinanet": lambda like: ac.anchors.retinanet((800, 1344), convention="mmdet", like=like),
    "ssd": lambda like: ac.anchors.ssd(300, convention="torchvision", like=like),
    "points": lambda like: ac.anchors.points(640, STRIDES, like=like),
    "multibox_prior": lambda like: ac.d2l.multibox_prior(like.expand(561, 728), [0.7, 0.5], [1, 2]),
}


@pytest.mark.parametrize("name", GENERATORS)
def test_anchors_take_at_most_two_operations(backend, name):
    like = backend(0.0)
    count = count_launches(lambda: GENERATORS[name](like), stub=True)
    assert count.kernels.total() == 1
    assert count.total <= 2, count


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_anchors_from_a_kernel_equal_numpys_exactly(backend, dtype):
    like = np.zeros(1, dtype)
    for create in (GENERATORS["ssd"], lambda x: ac.anchors.points((50, 70), STRIDES, like=x)):
        actual, expected = create(backend(like)), create(like)
        for name in ("boxes", "centers", "strides"):
            backend.assert_equal(getattr(actual, name), getattr(expected, name))


def test_array_engine_uses_large_tiles_off_the_cpu():
    boxes, anchors = (
        torch.empty((10_000, 4), device="meta"),
        torch.empty((201_600, 4), device="meta"),
    )
    objects = torch.empty((16, 50, 4), device="meta")
    assert count_launches(lambda: ac.iou(boxes, boxes)).total <= 100
    assert count_launches(lambda: ac.assign.max_iou(anchors, objects)).total <= 600


def test_a_planned_composite_runs_once_for_each_pattern(backend):
    runs = []

    @dispatch.planned_composite
    def compute_overlaps(boxes, *, is_doubled):
        runs.append(is_doubled)
        return ac.iou(boxes[1:] * 2 if is_doubled else boxes[1:], boxes[:1])[:, 0]

    boxes = backend([[0.0, 0, 4, 4], [0, 0, 2, 2], [0, 0, 1, 1]])
    for is_doubled, expected in (False, 1 / 4), (True, 1):
        for pair in boxes[:2], boxes[1:]:
            backend.assert_equal(compute_overlaps(pair, is_doubled=is_doubled), [expected])
    assert runs == [False, True, True]  # a replay would skip the multiplication
