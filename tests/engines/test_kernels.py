"""The GPU kernels: on a GPU if there is one, and otherwise in Triton's interpreter.

The interpreter is slow, so these are a few inputs chosen to cross the edges of leaves, blocks and
segments. ``TRITON_INTERPRET=1 pytest -k torch-triton`` runs every other test on it too.
"""

import json
import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings

import anchorcore as ac
from anchorcore import formulas
from anchorcore_backends import primitives
from anchorcore_backends.dispatch import select_engine
from anchorcore_backends.engines import triton as triton_engine
from tests import strategies
from tests.backends import KERNEL_BACKENDS
from tests.engines import fixed_shape
from tests.engines import test_loops as properties

if not KERNEL_BACKENDS:
    pytest.skip("needs torch and Triton", allow_module_level=True)


from anchorcore_backends.engines.triton import codegen, runtime, search
from tests.engines import compile_kernels

ROOT = Path(__file__).parents[2]
FEW_EXAMPLES = settings(max_examples=3)


@pytest.fixture(params=KERNEL_BACKENDS, ids=str)
def backend(request):
    with ac.engine("triton"):
        assert select_engine([request.param([1.0])])[0].name == "triton"
        yield request.param


test_empty_input = properties.test_empty_input
test_gather_and_scatter = properties.test_gather_and_scatter
test_parameters = properties.test_parameters_reach_the_formula
test_map = properties.test_map_broadcasts_mixes_dtypes_and_reads_any_layout


@pytest.mark.parametrize("name", fixed_shape.CALLS)
def test_public_functions_agree_with_the_array_engine(backend, name):
    fixed_shape.assert_matches_numpy(
        backend, name, fixed_shape.run_call(name, fixed_shape.create_backend_inputs(backend))
    )


@properties.CASES
@pytest.mark.parametrize("serial_leaves", [1, 128])
@FEW_EXAMPLES
@given(a=strategies.boxes(70, broken=True), b=strategies.boxes(2, 3, broken=True))
def test_best_and_top_k_across_leaves(backend, monkeypatch, name, serial_leaves, a, b):
    monkeypatch.setattr(search, "MAX_SERIAL_LEAVES", serial_leaves)
    monkeypatch.setattr(search, "LEAF", 32)
    a = a[np.argsort(a[:, 0])]  # so that hulls differ, and some leaves are skipped
    properties.check_best(backend, name, a, b)
    properties.check_top_k(backend, name, a, b[:1], 4)


def test_top_k_pads_lists_longer_than_the_rows(backend):
    rng = np.random.default_rng(0)
    a, b = (strategies.random_boxes(rng, *shape) for shape in ([40], [1, 2]))
    for k in (33, 600):
        properties.check_top_k(backend, "dense", a, b, k)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(("n", "m"), [(2100, 7), (70, 600)])
def test_iou_of_strided_arrays_is_the_array_engines(backend, dtype, n, m):
    rng = np.random.default_rng(0)
    a, b = (strategies.random_boxes(rng, *shape, dtype=dtype) for shape in ([2 * n], [2, m]))
    a[2, 1], b[1, 3] = np.nan, 0
    actual = ac.iou(backend(a)[::2], backend(b.swapaxes(1, 2).copy()).swapaxes(1, 2))
    with ac.engine("array"):
        backend.assert_equal(actual, ac.iou(a[::2], b))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_function_of_formulas(backend, dtype):
    rng = np.random.default_rng(0)
    rows, count = rng.normal(0, 3, (200, 2)).astype(dtype), rng.integers(4, size=200)
    rows[:4] = [[0, 1], [2.5, 0], [-0.5, 2], [0, 0]]
    formula = compile_kernels.apply_every_op
    actual = primitives.map_rows(
        formula, backend(rows), values=[backend(count), backend(count > 1), 0.1]
    )
    with ac.engine("array"):
        expected = primitives.map_rows(formula, rows, values=[count, count > 1, 0.1])
    for name, x in expected.items():
        backend.assert_close(actual[name], x, rtol=8 * np.finfo(dtype).eps, atol=0)


def test_float64_thresholds_are_not_narrowed(backend):
    boxes, scores = backend(np.array([[0, 0, 1, 1], [0, 0, 3, 1.0]])), backend(np.array([2, 1.0]))
    backend.assert_equal(ac.nms(boxes, scores, 1 / 3), [0, 1])
    backend.assert_equal(ac.nms(boxes, scores, np.nextafter(1 / 3, 0)), [0])


def test_what_kernels_cannot_take_goes_to_other_engines(backend):
    if backend.library == "cupy":
        assert select_engine([backend([1], np.uint16)])[0].name != "triton"
        return
    torch, boxes = backend.module, backend([[0.0, 0, 2, 2], [1, 0, 3, 2]])
    backend.assert_equal(torch.vmap(ac.area)(boxes), [4, 4])
    assert primitives.gather_rows(boxes.bfloat16(), backend([1])).dtype == torch.bfloat16
    ac.area(boxes.requires_grad_()).sum().backward()
    backend.assert_equal(boxes.grad, [[-2, -2, 2, 2]] * 2)
    assert not primitives.find_best_pairs(formulas.iou, boxes, boxes).row_value.requires_grad
    np.testing.assert_array_equal(ac.area(np.float32([0, 0, 2, 2])), 4)


def test_launcher_keeps_compiled_kernel_alive():
    class CompiledKernel:
        run = function = packed_metadata = None

    compiled = CompiledKernel()
    reference, launcher = weakref.ref(compiled), runtime.load_kernel(compiled)
    del compiled
    assert reference() is not None
    del launcher
    assert reference() is None


def test_different_generated_functions_have_different_names():
    """The compiler reuses the first function of each name, unlike the interpreter."""
    printers = [codegen.Printer("combine(x)", "float32") for _ in range(2)]
    for increment, printer in enumerate(printers):
        printer.add_line(f"return x + {increment}")
    assert len({printer.define_function().fn.__qualname__ for printer in printers}) == 2


def test_replay_rebuilds_dict_inside_tuple(backend):
    compute_areas = runtime.planned(lambda boxes: ({"area": ac.area(boxes)},))
    for side in (2.0, 3.0):
        (result,) = compute_areas(backend([[0, 0, side, side]]))
        backend.assert_equal(result["area"], [side**2])


@pytest.mark.slow
def test_every_kernel_compiles_for_an_a100_and_an_h100():
    paths = os.pathsep.join([str(ROOT), str(ROOT / "backends"), os.environ.get("PYTHONPATH", "")])
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": paths}
    command = [sys.executable, "-m", compile_kernels.__name__]
    run = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stderr
    report = json.loads(run.stdout)

    modules = [x for name, x in sys.modules.items() if name.startswith(triton_engine.__name__)]
    kernels = {n for x in modules for n, k in vars(x).items() if isinstance(k, runtime.Kernel)}
    assert {name for name, size, _ in report["exact"] + report["other"] if size} == kernels
    instructions = {x for *_, used in report["exact"] for x in used}
    assert {"div.rn.f32", "div.rn.f64"} <= instructions
    assert not [x for x in instructions if x.startswith("fma") or "approx" in x or "full" in x]
