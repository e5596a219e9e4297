"""Selects the engine for a call, from its arrays alone unless the caller forces one."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import array_api_compat as compat
import numpy as np

from anchorcore_backends.arrays import (
    NUMPY_TYPES,
    Array,
    copy_constant,
    get_index_dtype,
    get_namespace,
    get_torch_framework,
    is_array,
    is_host_readable,
    is_torch,
    is_traced,
    stop_gradient,
    to_numpy,
)
from anchorcore_backends.compiler.formula import Range, Table
from anchorcore_backends.engines.array import ArrayEngine
from anchorcore_backends.engines.loading import load_numba_engine, load_triton_engine
from anchorcore_backends.engines.numpy import NumpyEngine
from anchorcore_backends.engines.protocol import Engine, HostEngine

ENGINE_NAMES = ("array", "numba", "triton", "portable")
ARRAY_ENGINE: Engine = ArrayEngine()
NUMPY_ENGINE: HostEngine = NumpyEngine()

#: Converts an engine's result to the caller's library.
type Restore = Callable[[Array], Array]
type Selection = tuple[Engine, Sequence[Any], Restore | None]

_MEMORYLESS_TYPES = (int, float, Range)

_EXTRAS = {"numba": "fast", "triton": "triton"}

_forced_name: ContextVar[str | None] = ContextVar(
    "engine", default=os.environ.get("ANCHORCORE_ENGINE") or None
)


@contextlib.contextmanager
def engine(name: str) -> Iterator[None]:
    """Force an engine inside a ``with`` block, in this thread.

    The variable ``ANCHORCORE_ENGINE`` does the same for a whole process. A forced engine that
    cannot run on this machine raises an error. Arrays that it does not take, such as those being
    traced, use the ``"array"`` engine.

    Args:
        name: ``"array"``; ``"numba"``, for CPU arrays; ``"triton"``, for GPU arrays; or
            ``"portable"``: the array engine without its CPU shortcuts, as tracers run it.

    Examples:
        >>> with ac.engine("array"):
        ...     ac.area([[0, 0, 2, 3]])
        array([6.])
    """
    _validate_name(name)
    token = _forced_name.set(name)
    try:
        yield
    finally:
        _forced_name.reset(token)


def select_engine(arrays: Sequence[Any], *, differentiable: bool = False) -> Selection:
    """Select the engine for `arrays`. The first is an array; others may be numbers or None.

    Returns:
        The engine; the arrays as it takes them, without gradients unless `differentiable`; and the
        conversion of its results, if they need one.
    """
    first = arrays[0]
    if isinstance(first, NUMPY_TYPES):
        return _get_cpu_engine(_forced_name.get()), arrays, None
    if is_torch(first):
        return _select_torch_engine(arrays, differentiable)
    if compat.is_cupy_array(first):
        return _select_gpu_engine(arrays, first.device.id), arrays, None
    return ARRAY_ENGINE, arrays if differentiable else _detach_all(arrays), None


def select_map_engine(operands: Sequence[Any], *, differentiable: bool) -> Selection:
    """Do `select_engine` for a map's operands, which may be tables, ranges and half precision."""
    if type(operands[0]) is np.ndarray:
        return _get_cpu_engine(_forced_name.get()), operands, None
    if Table not in map(type, operands) and is_torch(operands[0]):
        return _select_torch_engine(operands, differentiable)
    arrays = [x.array if type(x) is Table else x for x in operands]
    if starts_with_array := type(arrays[0]) not in _MEMORYLESS_TYPES:
        selection = select_engine(arrays, differentiable=differentiable)
    else:
        like = next(x for x in arrays if type(x) not in _MEMORYLESS_TYPES)
        selection = select_engine((like, *arrays), differentiable=differentiable)
    engine, views, restore = selection
    if views is arrays:
        return engine, operands, restore
    views = views if starts_with_array else views[1:]
    pairs = zip(operands, views, strict=True)
    return engine, [Table(x, *old[1:]) if type(old) is Table else x for old, x in pairs], restore


def can_read_values(x: Array) -> bool:
    """Tell whether a check may read `x`: that neither synchronizes a device nor breaks a trace.

    Tensors that Triton's interpreter takes count as being on a GPU.
    """
    if isinstance(x, NUMPY_TYPES):
        return True
    return is_host_readable(x) and not (_is_interpreted() and is_torch(x))


def is_launch_bound(x: Array) -> bool:
    """Tell whether each pass over `x` costs a launch, so that maps should be fused."""
    return select_engine((x,))[0].fuses_maps


def get_host_engine() -> HostEngine:
    """Return the engine for the sequential primitives, which take NumPy arrays."""
    return _get_host_engine(_forced_name.get())


def _select_torch_engine(arrays: Sequence[Any], differentiable: bool) -> Selection:
    first, framework = arrays[0], get_torch_framework()
    torch = framework.torch
    if framework.is_intercepted():
        if not differentiable and framework.can_call_operators():
            import anchorcore_backends.operators as operators

            return operators.OPERATOR_ENGINE, _detach_all(arrays), None
        return ARRAY_ENGINE, arrays if differentiable else _detach_all(arrays), None
    for x in arrays:
        if getattr(x, "requires_grad", False):
            if differentiable and torch.is_grad_enabled():
                return ARRAY_ENGINE, arrays, None
            arrays = [x.detach() if getattr(x, "requires_grad", False) else x for x in arrays]
            break
    is_cpu, name = first.is_cpu, _forced_name.get()
    if (name == "triton" and _is_interpreted()) if is_cpu else first.is_cuda:
        return _select_gpu_engine(arrays, first.get_device()), arrays, None
    if not is_cpu or (cpu_engine := _get_cpu_engine(name)) is ARRAY_ENGINE:
        return ARRAY_ENGINE, arrays, None
    try:
        views = framework.view_as_numpy(arrays)
    except (RuntimeError, TypeError):  # a tensor without storage, or of a dtype that NumPy lacks
        return ARRAY_ENGINE, arrays, None
    return cpu_engine, views, torch.from_numpy


def _is_interpreted() -> bool:
    """Tell whether Triton is forced, and runs kernels on CPU tensors."""
    if _forced_name.get() != "triton":
        return False
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


def _detach_all(arrays: Sequence[Any]) -> list[Any]:
    return [stop_gradient(x) for x in arrays]


@functools.cache
def _get_cpu_engine(name: str | None) -> Engine:
    return ARRAY_ENGINE if name == "portable" else _get_host_engine(name)


@functools.cache
def _get_host_engine(name: str | None) -> HostEngine:
    _validate_name(name)
    if name in ("array", "portable") or not importlib.util.find_spec("numba"):
        return NUMPY_ENGINE
    try:
        return load_numba_engine(forced=name == "numba")
    except Exception as error:  # a broken install raises anything on import
        _report_fallback("numba", error, forced=name == "numba")
        return NUMPY_ENGINE


def _select_gpu_engine(arrays: Sequence[Any], device_index: int) -> Engine:
    key = _forced_name.get(), device_index
    if key not in _gpu_engines:
        if is_traced(arrays[0]) and not _is_capturing(arrays[0]):
            return ARRAY_ENGINE
        _gpu_engines[key] = _load_gpu_engine(key[0], arrays[0])
    gpu_engine = _gpu_engines[key]
    return gpu_engine if gpu_engine is not None and gpu_engine.can_read(arrays) else ARRAY_ENGINE


def _is_capturing(x: Array) -> bool:
    """Tell whether a traced GPU array is in a CUDA graph capture, rather than fake."""
    return not is_torch(x) or type(x) is sys.modules["torch"].Tensor


_gpu_engines: dict[tuple[str | None, int], Any] = {}


def _load_gpu_engine(name: str | None, like: Array) -> Engine | None:
    _validate_name(name)
    if name in ("array", "portable"):
        return None
    try:
        return load_triton_engine(like, forced=name == "triton")
    except Exception as error:  # import, C compiler, driver and cache errors have no common base
        _report_fallback("triton", error, forced=name == "triton")
        return None


_warned_engines: set[str] = set()


def _report_fallback(name: str, error: Exception, *, forced: bool) -> None:
    cause = f"the {name} engine cannot run: {type(error).__name__}: {error}"
    if forced:
        raise RuntimeError(cause) from error
    if name not in _warned_engines:
        _warned_engines.add(name)
        advice = "ANCHORCORE_ENGINE=array selects it without this warning"
        warnings.warn(f"{cause}. Using the slower array engine; {advice}", stacklevel=2)


def _validate_name(name: str | None) -> None:
    if name is not None and name not in ENGINE_NAMES:
        raise ValueError(f"the engine must be one of {', '.join(ENGINE_NAMES)}, got {name!r}")
    if name in _EXTRAS and not importlib.util.find_spec(name):
        install = f'pip install "anchorcore[{_EXTRAS[name]}]"'
        raise ModuleNotFoundError(f"the {name} engine needs {name.title()}: {install}")


def untraceable[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Mark a function that reads array values. ``torch.compile`` breaks its graph around it."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            eager: Callable[P, R] = torch.compiler.disable(function)
            return eager(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def composite[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Mark a sequence of primitives and array operations whose results have no gradients.

    Its first argument is an array. Positional array arguments are detached, and CPU tensors among
    them become NumPy views, on which each step costs less. The arrays in the result, which may be
    nested in tuples, lists, dicts and dataclasses, are converted back.
    """
    return _wrap_composite(function, differentiable=False)


def planned_composite[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Mark a `composite` that only calls primitives and takes views, and reads no value on a GPU.

    The Triton engine replays its launches without running it. Its other arguments are hashable.
    """
    return _wrap_composite(function, differentiable=False, is_planned=True)


def differentiable_composite[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Mark a `composite` whose results have gradients if an argument has one."""
    return _wrap_composite(function, differentiable=True)


def _wrap_composite[**P, R](
    function: Callable[P, R], *, differentiable: bool, is_planned: bool = False
) -> Callable[P, R]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if isinstance(args[0], NUMPY_TYPES):
            return function(*args, **kwargs)
        engine, views, restore = select_engine(args, differentiable=differentiable)
        result = (engine.plan_function(function) if is_planned else function)(*views, **kwargs)
        return result if restore is None else _convert_arrays(result, restore)

    return call


def host_composite[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Mark a `composite` that takes NumPy arrays only. Other arrays are copied, which synchronizes.

    Results return to the library and device of the first array argument.
    """

    @untraceable
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        like = next(x for x in args if is_array(x))
        if isinstance(like, NUMPY_TYPES):
            return function(*args, **kwargs)
        _, (like, *views), restore = select_engine((like, *args))
        if restore is not None and not any(map(is_array, kwargs.values())):
            return _convert_arrays(function(*views, **kwargs), restore)
        if any(map(is_traced, views)):
            raise ValueError(
                "a sequential method reads its arrays on the host, so it cannot be traced: "
                "use detect or matrix_nms"
            )
        on_host = [to_numpy(x) if is_array(x) else x for x in views]
        keywords = {key: to_numpy(x) if is_array(x) else x for key, x in kwargs.items()}
        convert = restore or functools.partial(_copy_to_device, like=like)
        return _convert_arrays(function(*on_host, **keywords), convert)

    return call


def _convert_arrays(x: Any, convert: Restore) -> Any:
    if isinstance(x, NUMPY_TYPES):
        return convert(x if type(x) is np.ndarray else np.asarray(x))
    if isinstance(x, tuple | list):
        items = [_convert_arrays(item, convert) for item in x]
        return type(x)(*items) if hasattr(x, "_fields") else type(x)(items)
    if isinstance(x, dict):
        return {key: _convert_arrays(item, convert) for key, item in x.items()}
    if dataclasses.is_dataclass(x):
        return type(x)(**_convert_arrays(vars(x), convert))  # type: ignore[misc]
    return x


def _copy_to_device(x: Array, like: Array) -> Array:
    dtypes = {"f": like.dtype, "b": get_namespace(like).bool}
    return copy_constant(x, like, dtypes.get(x.dtype.kind, get_index_dtype(like)))
