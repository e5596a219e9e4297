"""torch's tracers and function transforms see every operation, or none that matters."""

import pytest

import anchorcore as ac
from tests.backends import KERNEL_BACKENDS, Backend
from tests.engines import fixed_shape

torch = pytest.importorskip("torch")

from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

pytestmark = pytest.mark.slow

TORCH_BACKENDS = [Backend("torch", "numba"), *(x for x in KERNEL_BACKENDS if x.library == "cuda")]
EVERY_CALL = pytest.mark.parametrize("name", fixed_shape.CALLS)


@pytest.fixture(params=TORCH_BACKENDS, ids=str)
def backend(request):
    with ac.engine(request.param.engine):
        yield request.param


@EVERY_CALL
def test_functionalize_gives_the_eager_result(backend, name):
    functional = torch.func.functionalize(lambda arrays: fixed_shape.run_call(name, arrays))
    fixed_shape.assert_matches_numpy(
        backend, name, functional(fixed_shape.create_backend_inputs(backend))
    )


@EVERY_CALL
def test_make_fx_graph_computes_on_new_values(backend, name):
    arrays = fixed_shape.create_backend_inputs(backend)
    examples = {key: torch.ones_like(x) for key, x in arrays.items()}
    graph = make_fx(lambda arrays: fixed_shape.run_call(name, arrays))(examples)
    fixed_shape.assert_matches_numpy(backend, name, graph(arrays))


READING_CALLS = {
    "nms": lambda boxes, scores: ac.nms(boxes, scores, 0.5),
    "soft_nms": lambda boxes, scores: ac.soft_nms(boxes, scores, method="linear").scores,
    "overlapping_pairs": lambda boxes, _: ac.overlapping_pairs(boxes, boxes).values,
    "fuse_boxes": lambda boxes, scores: ac.fuse_boxes([boxes], [scores]).boxes,
    "merge_boxes": lambda boxes, scores: ac.merge_boxes(boxes, scores).boxes,
    "detections": lambda boxes, scores: ac.detect(boxes[None], scores[None, :, None])[0].boxes,
    "anchors": lambda boxes, _: ac.anchors.points(16, [8], like=boxes).boxes,
}


def mutate_and_call(name):
    def call(boxes, scores):
        moved = boxes.clone()
        moved[0].add_(1)
        return READING_CALLS[name](moved, scores * 0.5) + 0

    return call


@pytest.mark.parametrize("name", READING_CALLS)
@pytest.mark.parametrize("transform", ["compile", "functionalize"])
def test_a_function_that_reads_values_gives_the_eager_result(backend, name, transform):
    arrays = backend([[0.0, 0, 4, 3], [1, 1, 5, 4], [9, 9, 12, 12]]), backend([0.8, 0.9, 0.7])
    call = mutate_and_call(name)
    torch.compiler.reset()
    transformed = torch.func.functionalize(call)
    if transform == "compile":
        transformed = torch.compile(call, backend="aot_eager")
    torch.testing.assert_close(transformed(*arrays), call(*arrays))


@pytest.mark.parametrize("name", ["nms", "soft_nms", "fuse_boxes", "merge_boxes"])
def test_make_fx_refuses_a_result_of_unknown_length(backend, name):
    with pytest.raises(ValueError, match="cannot be traced"):
        make_fx(mutate_and_call(name))(backend([[0.0, 0, 4, 3]]), backend([0.8]))


@pytest.mark.parametrize("name", ["max_iou", "task_aligned", "detect"])
def test_a_compiled_graph_keeps_searches_on_the_compiled_engine(backend, name):
    targets = []

    def list_targets(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    compiled = torch.compile(fixed_shape.run_call, fullgraph=True, backend=list_targets)
    fixed_shape.assert_matches_numpy(
        backend, name, compiled(name, fixed_shape.create_backend_inputs(backend))
    )
    assert "anchorcore.run_primitive" in targets
    assert not [x for x in targets if "sort" in x or "while_loop" in x]
