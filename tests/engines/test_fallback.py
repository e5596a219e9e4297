"""A compiled engine that cannot run gives way to the array engine, with one warning."""

import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import anchorcore as ac
from anchorcore_backends import dispatch
from tests.backends import KERNEL_BACKENDS
from tests.engines.subprocesses import run_python

AREA = """
import warnings, anchorcore as ac
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(ac.area([0, 0, 2, 3]), ac.nms([[0, 0, 2, 3]], [1], 0.5))
print(*(x.message for x in caught if "engine" in str(x.message)), sep="\\n")
try:
    with ac.engine("numba"):
        ac.area([0, 0, 2, 3])
except RuntimeError as error:
    print(error)
"""


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["NUMBA_DISABLE_JIT", "needs an older NumPy"])
def test_unusable_numba_falls_back_unless_forced(cause, tmp_path):
    pytest.importorskip("numba")
    if cause == "NUMBA_DISABLE_JIT":
        output = run_python(AREA, NUMBA_DISABLE_JIT="1")
    else:
        (tmp_path / "numba.py").write_text(f"raise ImportError({cause!r})")
        output = run_python(f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{AREA}")
    result, warning, error = output.splitlines()
    assert result == "6.0 [0]"
    assert cause in warning
    assert cause in error


@pytest.mark.slow
def test_cpu_calls_import_no_gpu_library_even_with_the_interpreter_on():
    pytest.importorskip("torch")
    code = """
import sys, anchorcore as ac
ac.iou([[0, 0, 2, 3]], [[0, 0, 2, 3]])
print(sorted({"torch", "triton", "cupy"} & {*sys.modules}))
import torch
ac.area(torch.ones(4))
print("anchorcore_backends.engines.triton" in sys.modules)
"""
    assert run_python(code, TRITON_INTERPRET="1").splitlines() == ["[]", "False"]


def break_triton(cause, patch):
    import torch
    import triton

    from anchorcore_backends.engines.triton import runtime
    from anchorcore_backends.frameworks import torch as framework

    def fail_to_build(*_):
        raise RuntimeError("Failed to find C compiler")

    knobs = SimpleNamespace(runtime=SimpleNamespace(interpret=cause == "TRITON_INTERPRET"))
    patch.setattr(triton, "knobs", knobs)
    patch.setattr(runtime, "INTERPRETED", False)
    patch.setattr(runtime, "_write_zero", fail_to_build)
    patch.setattr(framework, "get_capability", lambda _: 61 if cause == "capability" else 90)
    if cause == "import of triton":
        patch.setitem(sys.modules, "triton", None)
    elif cause == "3.6 or later":
        patch.setattr(triton, "__version__", "3.1.0")
    elif cause == "ROCm":
        patch.setattr(torch.version, "hip", "7.0")


@pytest.fixture
def like(monkeypatch):
    """A tensor for a device that dispatch has not seen."""
    if not KERNEL_BACKENDS:
        pytest.skip("needs torch and Triton")
    monkeypatch.setattr(dispatch, "_gpu_engines", {})
    monkeypatch.setattr(dispatch, "_warned_engines", set())
    return pytest.importorskip("torch").ones(4)


CAUSES = ["3.6 or later", "ROCm", "capability", "C compiler"]


@pytest.mark.parametrize("cause", [*CAUSES, "import of triton", "TRITON_INTERPRET"])
def test_unusable_triton_falls_back_with_one_warning(like, cause):
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        break_triton(cause, patch)
        engines = [dispatch._select_gpu_engine([like], device) for device in (0, 0, 1)]
    assert engines == [dispatch.ARRAY_ENGINE] * 3
    assert [cause in str(x.message) for x in caught] == [True]


@pytest.mark.parametrize("cause", CAUSES)
def test_forcing_an_unusable_triton_raises(like, cause):
    with pytest.MonkeyPatch.context() as patch, ac.engine("triton"):
        break_triton(cause, patch)
        with pytest.raises(RuntimeError, match=cause):
            dispatch._select_gpu_engine([like], 0)
        np.testing.assert_array_equal(ac.area(np.float32([0, 0, 2, 2])), 4)
