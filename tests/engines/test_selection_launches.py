"""The GPU operations of suppression, detection and sampling, at real sizes."""

import numpy as np
import pytest

import anchorcore as ac
from tests import strategies
from tests.backends import KERNEL_BACKENDS

TORCH_BACKENDS = [backend for backend in KERNEL_BACKENDS if backend.library != "cupy"]
if not TORCH_BACKENDS:
    pytest.skip("needs torch and Triton", allow_module_level=True)

from tests.engines.launches import count_launches  # noqa: E402


@pytest.fixture(params=TORCH_BACKENDS, ids=str)
def backend(request):
    with ac.engine("triton"):
        yield request.param


def create_zeros(backend, *shape, dtype=np.float32):
    return backend(np.zeros(shape, dtype))


def assert_budget(call, budget):
    count = count_launches(call, stub=True)
    assert count.total <= budget, count
    assert count.synchronizations == 0
    assert not {"sort", "topk"} & set(count.torch_operations)


def test_nms_takes_four_operations_and_one_synchronization(backend):
    boxes = backend(strategies.random_boxes(np.random.default_rng(0), 1024))
    scores, labels = create_zeros(backend, 1024), create_zeros(backend, 1024, dtype=np.int64)
    count = count_launches(lambda: ac.nms(boxes, scores, 0.5, labels=labels), stub=True)
    assert count.total <= 4, count
    assert count.synchronizations == 1
    assert "sort" not in count.torch_operations


@pytest.mark.parametrize("image_count", [1, 8])
@pytest.mark.parametrize(
    "options",
    [{}, {"multi_label": True, "max_candidates": 30_000}, {"oriented": True, "num_classes": 79}],
    ids=["default", "multi-label", "oriented"],
)
def test_yolo_detect_takes_six_operations(backend, image_count, options):
    output = create_zeros(backend, image_count, 84, 8400)
    assert_budget(lambda: ac.yolo.detect(output, version="v8", **{"num_classes": 80, **options}), 6)


def test_yolox_detect_takes_six_operations(backend):
    if backend.library == "torch":
        pytest.skip("the priors are cached only on a GPU")
    output, head = create_zeros(backend, 2, 8400, 85), {"version": "yolox", "num_classes": 80}
    assert_budget(lambda: ac.yolo.detect(output, input_size=640, **head), 6)


def test_detect_with_class_boxes_and_min_size_takes_six_operations(backend):
    boxes, scores = create_zeros(backend, 2, 300, 90, 4), create_zeros(backend, 2, 300, 90)
    assert_budget(lambda: ac.detect(boxes, scores, multi_label=True, min_size=1), 6)


def test_select_top_k_takes_three_operations(backend):
    boxes, scores = create_zeros(backend, 2, 8400, 4), create_zeros(backend, 2, 8400, 80)
    assert_budget(lambda: ac.select_top_k(boxes, scores, count=300), 3)


@pytest.mark.parametrize("shape", [(2, 201_600), (32, 8732)])
def test_sampling_takes_eight_operations(backend, shape):
    loss, index = create_zeros(backend, *shape), create_zeros(backend, *shape, dtype=np.int64)
    match = ac.assign.Match(index, index > 0, loss, create_zeros(backend, shape[1], 4), 1)
    assert_budget(lambda: ac.assign.sample(match, seed=0), 8)
    assert_budget(lambda: ac.assign.hard_negatives(match, loss), 8)
