"""Tests that need a real GPU: streams, graphs, synchronization, autocast and large results."""

import contextlib

import numpy as np
import pytest

import anchorcore as ac
from tests import naive, strategies
from tests.backends import BACKENDS
from tests.engines import fixed_shape

GPU_BACKENDS = [backend for backend in BACKENDS if backend.library in ("cuda", "cupy")]
TORCH_BACKENDS = [backend for backend in GPU_BACKENDS if backend.library == "cuda"]
EVERY_CALL = pytest.mark.parametrize("name", fixed_shape.CALLS)


@pytest.fixture(params=GPU_BACKENDS, ids=str)
def backend(request):
    with ac.engine(request.param.engine):
        yield request.param


def select_backends(backends):
    return pytest.mark.parametrize("backend", backends, ids=str, indirect=True)


@contextlib.contextmanager
def forbid_synchronization(torch):
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@EVERY_CALL
def test_agrees_with_numpy(backend, name):
    fixed_shape.assert_matches_numpy(
        backend, name, fixed_shape.run_call(name, fixed_shape.create_backend_inputs(backend))
    )


@select_backends(TORCH_BACKENDS)
@EVERY_CALL
def test_cuda_graph_replays_on_new_values(backend, name):
    torch, arrays = backend.module, fixed_shape.create_backend_inputs(backend)
    graph, inputs = torch.cuda.CUDAGraph(), {key: torch.ones_like(x) for key, x in arrays.items()}
    fixed_shape.run_call(name, inputs)  # compiles
    with torch.cuda.graph(graph):
        results = fixed_shape.run_call(name, inputs)
    for key, x in arrays.items():
        inputs[key].copy_(x)
    graph.replay()
    fixed_shape.assert_matches_numpy(backend, name, results)


@select_backends(TORCH_BACKENDS)
@EVERY_CALL
def test_call_under_autocast_is_exact_and_does_not_synchronize(backend, name):
    torch, arrays = backend.module, fixed_shape.create_backend_inputs(backend)
    fixed_shape.run_call(name, arrays)
    may_synchronize = backend.engine == "array" and ("detect" in name or "yolox" in name)
    with (
        torch.autocast("cuda"),
        contextlib.nullcontext() if may_synchronize else forbid_synchronization(torch),
    ):
        results = fixed_shape.run_call(name, arrays)
    fixed_shape.assert_matches_numpy(backend, name, results)


def test_work_is_ordered_on_the_callers_stream(backend):
    library, boxes = backend.module, strategies.random_boxes(np.random.default_rng(0), 50)
    source, target = backend(boxes), backend(np.zeros_like(boxes))
    large = backend(np.zeros(1 << 26, np.float32))
    ac.iou(target, target)  # compiles
    backend.numpy(target)  # synchronizes
    is_cupy = backend.library == "cupy"
    stream = library.cuda.Stream(non_blocking=True) if is_cupy else library.cuda.Stream()
    with stream if is_cupy else library.cuda.stream(stream):
        for _ in range(200):  # a kernel on another stream would run before these, and read zeros
            large += 1
        target += source
        result = ac.iou(target, target)
    stream.synchronize()
    backend.assert_equal(result, naive.iou(boxes, boxes))


@select_backends([backend for backend in GPU_BACKENDS if backend.engine == "triton"])
def test_iou_indexes_beyond_int32(backend):
    boxes = strategies.random_boxes(np.random.default_rng(0), 47_000)
    arrays = backend(boxes)
    backend.assert_equal(ac.iou(arrays, arrays)[-3:], naive.iou(boxes[-3:], boxes))


def test_training_sizes_match_cpu_deterministically(backend):
    rng = np.random.default_rng(0)
    anchors = ac.anchors.retinanet((800, 1344), convention="torchvision").boxes
    boxes = strategies.random_boxes(rng, 4, 50, extent=800, largest=400).round()
    dense_boxes = strategies.random_boxes(rng, 20_000, extent=600, largest=60).round()
    scores = rng.random(20_000, np.float32).round(3)
    with ac.engine("array"):
        match, kept = ac.assign.max_iou(anchors, boxes), ac.nms(dense_boxes, scores, 0.3)
    for _ in range(5):
        actual = ac.assign.max_iou(backend(anchors), backend(boxes))
        backend.assert_equal(actual.index, match.index)
        backend.assert_equal(actual.counts, match.counts)
        backend.assert_equal(ac.nms(backend(dense_boxes), backend(scores), 0.3), kept)
