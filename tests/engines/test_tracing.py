"""Functions of fixed shape read no values: they can be traced, and never synchronize a GPU."""

import collections

import pytest

import anchorcore as ac
from tests.backends import Backend
from tests.engines import fixed_shape
from tests.engines.tiling import patch_tile_size

torch = pytest.importorskip("torch")

from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

EVERY_CALL = pytest.mark.parametrize("name", fixed_shape.CALLS)


class OperationCounter(TorchDispatchMode):
    """Counts the operations that would launch a kernel, and the arrays that came from the host."""

    def __init__(self):
        super().__init__()
        self.operations, self.host_copies = collections.Counter(), []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if any(x.is_cpu for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x)):
            self.host_copies.append(function)
        elif not function.is_view and function.namespace == "aten":
            self.operations[function] += 1
        return result


def count_operations(name, monkeypatch, **sizes):
    """Count a call's operations on ``meta`` tensors. A synchronization or a host copy fails."""
    inputs = {
        key: torch.from_numpy(x).to("meta") for key, x in fixed_shape.create_inputs(**sizes).items()
    }
    fixed_shape.run_call(name, inputs)  # the first call may copy a table of constants
    with OperationCounter() as counter, monkeypatch.context() as patch:
        for constructor in ("asarray", "as_tensor", "tensor"):  # a dispatch mode does not see these
            patch.setattr(
                torch, constructor, wrap_with_log(getattr(torch, constructor), counter.host_copies)
            )
        results = fixed_shape.run_call(name, inputs)
    assert all(x.is_meta for x in results)
    assert counter.host_copies == []
    return counter.operations.total()


def wrap_with_log(constructor, copies):
    def construct(values, *args, **options):
        if not torch.is_tensor(values):
            copies.append(values)
        return constructor(values, *args, **options)

    return construct


@EVERY_CALL
@pytest.mark.slow
def test_operation_count_is_constant_within_one_tile(name, monkeypatch):
    # Greedy matching is sequential: the array engine takes one step for each object.
    object_count = 3 if name in ("greedy", "d2l.targets") else 40
    small = count_operations(name, monkeypatch)
    assert 0 < small == count_operations(name, monkeypatch, images=7, objects=object_count)


def count_tiled_operations(name, monkeypatch, images, objects):
    """Count a call's operations with a tile that holds a third of all anchor-object pairs."""
    patch_tile_size(monkeypatch, images * objects * len(fixed_shape.POINTS) // 3)
    return count_operations(name, monkeypatch, images=images, objects=objects)


@pytest.mark.parametrize("name", ["iou", "max_iou", "atss", "fcos", "task_aligned", "simota"])
@pytest.mark.slow
def test_operation_count_follows_the_tile_count_and_not_the_batch_size(name, monkeypatch):
    untiled = count_operations(name, monkeypatch)
    tiled = count_tiled_operations(name, monkeypatch, images=2, objects=3)
    assert untiled < tiled == count_tiled_operations(name, monkeypatch, images=8, objects=3)


@pytest.mark.parametrize("name", ["iou", "max_iou", "fcos"])
def test_operation_count_follows_the_tile_count_and_not_the_object_count(name, monkeypatch):
    tiled = count_tiled_operations(name, monkeypatch, images=2, objects=12)
    assert tiled == count_tiled_operations(name, monkeypatch, images=2, objects=48)


@EVERY_CALL
@pytest.mark.slow
def test_results_stay_on_the_device_of_the_arguments(name):
    if torch.version.cuda is None:
        pytest.skip("fake CUDA tensors need a CUDA build of torch")
    device = torch.device("cuda", 0 if torch.cuda.device_count() == 1 else 1)
    real = {key: torch.from_numpy(x) for key, x in fixed_shape.create_inputs().items()}
    with FakeTensorMode():
        inputs = {
            key: torch.empty(x.shape, dtype=x.dtype, device=device) for key, x in real.items()
        }
        assert {x.device for x in fixed_shape.run_call(name, inputs)} == {device}


@EVERY_CALL
@pytest.mark.slow
def test_torch_compile_has_no_graph_break(name):
    backend = Backend("torch", "array")
    torch.compiler.reset()
    # AOTAutograd doubles the time, so it gets one call of each kind of primitive.
    compiler = "aot_eager" if name in ("boxes", "iou", "targets", "atss", "detect") else "eager"
    compiled = torch.compile(fixed_shape.run_call, fullgraph=True, backend=compiler)
    fixed_shape.assert_matches_numpy(
        backend, name, compiled(name, fixed_shape.create_backend_inputs(backend))
    )


@pytest.mark.parametrize("name", ["task_aligned", "detect"])
@pytest.mark.slow
def test_dynamic_shapes_do_not_recompile(name):
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(
        fixed_shape.run_call,
        fullgraph=True,
        dynamic=True,
        backend=lambda x, _: graphs.append(x) or x,
    )
    for sizes in [(5, 7), (9, 11)]:  # distinct from all other sizes, or torch unifies them
        inputs = {key: torch.from_numpy(x) for key, x in fixed_shape.create_inputs(*sizes).items()}
        assert torch.equal(compiled(name, inputs)[-1], fixed_shape.run_call(name, inputs)[-1])
    assert len(graphs) == 1


@pytest.mark.slow
def test_compiled_suppression_graph_size_is_independent_of_the_limit():
    sizes, inputs = [], fixed_shape.create_backend_inputs(Backend("torch", "array"))

    def record_graph_size(graph, _):
        sizes.append(len(graph.graph.nodes))
        return graph

    for limit in (2, 30):
        torch.compiler.reset()
        detect = torch.compile(ac.detect, fullgraph=True, backend=record_graph_size)
        detections = detect(
            inputs["pred"], inputs["probs"], max_detections=limit, max_candidates=30
        )
        expected = ac.detect(inputs["pred"], inputs["probs"], max_detections=limit)
        assert torch.equal(detections.index, expected.index)
    assert sizes[0] == sizes[1]


def test_tracing_a_data_dependent_shape_raises():
    boxes = torch.empty((5, 4), device="meta")
    with pytest.raises(ValueError, match="cannot be traced: use detect"):
        ac.nms(boxes, boxes[:, 0], 0.5)


@EVERY_CALL
@pytest.mark.slow
def test_jax_jit_matches_numpy(name):
    jax, backend = pytest.importorskip("jax"), Backend("jax", "array")
    jitted = jax.jit(fixed_shape.run_call, static_argnums=0)
    fixed_shape.assert_matches_numpy(
        backend, name, jitted(name, fixed_shape.create_backend_inputs(backend))
    )


@pytest.mark.slow
def test_result_classes_are_jax_pytrees():
    jax, backend = pytest.importorskip("jax"), Backend("jax", "array")
    inputs = fixed_shape.create_backend_inputs(backend)
    points = fixed_shape.POINTS.to(inputs["boxes"])
    match = jax.jit(ac.assign.fcos)(points, inputs["boxes"])
    assert match.num_objects == 3
    expected = ac.assign.fcos(fixed_shape.POINTS, fixed_shape.create_inputs()["boxes"])
    backend.assert_equal(jax.jit(lambda match: match.counts)(match), expected.counts)
    detections = jax.jit(ac.detect)(inputs["pred"][:, :1], inputs["probs"][:, :1] + 1)
    backend.assert_equal(detections.count, [1, 1])


@pytest.mark.slow
def test_torch_compile_works_with_jax_imported():
    pytest.importorskip("jax")
    boxes = torch.tensor([[0.0, 0, 4, 3], [9, 9, 12, 12]])
    assign = torch.compile(ac.assign.max_iou, backend="eager", fullgraph=True)
    assert assign(boxes, boxes[1:]).index.tolist() == [-1, 0]


@pytest.mark.slow
def test_torch_compile_accepts_list_arguments():
    def run(boxes, scores):
        detections = ac.detect(ac.clip(boxes, [(9, 10)]), scores, score_threshold=[0.5, 0.95])
        match = ac.assign.max_iou(boxes[0], [[0, 0, 4, 3]])
        return detections.boxes, match.targets([[0, 0, 4, 3]], [7], coder=None, background=0).labels

    arrays = (
        torch.tensor([[[0.0, 0, 4, 3], [5, 5, 12, 12]]]),
        torch.tensor([[[0.1, 0.9], [0.8, 0]]]),
    )
    compiled = torch.compile(run, backend="eager", fullgraph=True)
    torch.testing.assert_close(compiled(*arrays), run(*arrays))


def test_vmap_of_iou_equals_batched_iou():
    boxes = torch.tensor([[[0.0, 0, 4, 3], [1, 0, 5, 3]], [[0, 0, 4, 3], [0, 0, 2, 3]]])
    torch.testing.assert_close(torch.vmap(ac.iou)(boxes, boxes), ac.iou(boxes, boxes))
