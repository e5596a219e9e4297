"""Compiles kernels, and launches them on torch's and CuPy's memory, devices and streams.

Triton's own launcher knows only torch's stream, and narrows Python numbers to 32 bits. Here every
number has 64, so offsets cannot overflow and float64 thresholds stay exact.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import array_api_compat as compat
import numpy as np
import triton
import triton.language as tl
from triton.compiler import ASTSource

from anchorcore_backends.arrays import Array, DType, is_torch
from anchorcore_backends.engines.triton import replay
from anchorcore_backends.engines.triton.replay import Variable, get_framework, planned

__all__ = [
    "INTERPRETED",
    "Kernel",
    "Variable",
    "allocate_array",
    "can_read",
    "count_blocks",
    "create_view",
    "get_dtype_name",
    "get_strides",
    "jit_helper",
    "plan_function",
    "planned",
    "round_to_power_of_two",
]

#: With ``TRITON_INTERPRET=1`` Triton runs kernels in NumPy, on CPU tensors.
INTERPRETED = bool(triton.knobs.runtime.interpret)
MIN_CAPABILITY = 80

_POINTERS = {
    **{f"int{bits}": f"*i{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"*fp{bits}" for bits in (16, 32, 64)},
    **{"bool": "*i1", "uint8": "*u8", "bfloat16": "*bf16"},
}
_NUMBERS = {int: "i64", float: "fp64"}
_ONE = tl.constexpr(1)
# A fused multiply-add would round differently from the other engines.
_OPTIONS = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


_get_planned = functools.cache(planned)


def can_read(arrays: Sequence[Any]) -> bool:
    """Tell whether kernels can read these arrays. Other arguments may be among them."""
    for x in arrays:
        dtype = getattr(x, "dtype", None)
        if dtype is not None and not _is_supported(x.__class__, dtype):
            return False
    return True


@functools.cache
def _is_supported(array_type: type, dtype: DType) -> bool:
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    # Other subclasses, such as fake and distributed tensors, may have no memory of their own.
    is_tensor = torch is not None and array_type in (torch.Tensor, torch.nn.Parameter)
    is_cupy = cupy is not None and array_type is cupy.ndarray and not INTERPRETED
    return (is_tensor or is_cupy) and get_dtype_name(dtype) in _POINTERS


def plan_function[F: Callable[..., Any]](function: F) -> F:
    """Return the one `planned` version of `function`."""
    return cast(F, _get_planned(function))


def validate_device(like: Array) -> None:
    """Raise an error unless a kernel compiles and launches on the device of `like`."""
    if INTERPRETED:
        return
    capability = get_framework(like).get_capability(like)
    if capability < MIN_CAPABILITY:
        needed, got = MIN_CAPABILITY / 10, capability / 10
        raise RuntimeError(f"Triton needs compute capability {needed} or later, got {got}")
    _write_zero(1, allocate_array((1,), like, "int32"))


@functools.cache
def get_dtype_name(dtype: DType) -> str:
    """Return NumPy's name for a dtype of torch or CuPy."""
    return str(dtype).rpartition(".")[2]


def allocate_array(
    shape: Sequence[int], like: Array, dtype: DType = None, strides: Sequence[int] | None = None
) -> Array:
    """Allocate on the device of `like`, in its dtype or the one that NumPy calls `dtype`."""
    name = get_dtype_name(like.dtype if dtype is None else dtype)
    return replay.allocate(get_framework(like).create_allocator(like, shape, name, strides))


def get_strides(x: Array) -> Sequence[int]:
    """Return the strides in elements."""
    return x.stride() if is_torch(x) else [stride // x.itemsize for stride in x.strides]


def create_view(x: Array | None, strides: Sequence[int] | None = None) -> tuple[Any, ...] | None:
    """Return ``(x, *strides)`` for a kernel. By default an axis of size 1 broadcasts.

    A stride of 1 is compiled in, so that Triton knows the contiguous axis. Triton 3.6 forgets it
    if a kernel assigns the view to a name, so kernels only index views and pass them on.
    """
    if x is None:
        return None
    if strides is None:
        strides = [s if size > 1 else 0 for size, s in zip(x.shape, get_strides(x), strict=True)]
    return x, *[_ONE if stride == 1 else stride for stride in strides]


def count_blocks(count: int, size: int) -> int:
    """Return how many blocks of `size` hold `count` items."""
    return -(-count // size)


def round_to_power_of_two(count: int, least: int) -> int:
    """Round up to a size that Triton's blocks can have."""
    return max(least, 1 << (count - 1).bit_length())


def jit_helper[F: Callable[..., Any]](function: F) -> F:
    """Mark a function that kernels call."""
    return cast(F, triton.jit(function))


class Kernel:
    """Marks a function that Python calls as ``function(programs, *arguments, **constants)``.

    Arguments are arrays, numbers, None and tuples of those. The kernel runs on the device of the
    first array, in its current stream.
    """

    def __init__(self, function: Callable[..., None]) -> None:
        self.function = triton.jit(function)
        self._launchers: dict[Any, replay.Launcher] = {}

    def __call__(self, programs: int, *args: Any, warps: int = 4, **constants: Any) -> None:
        """Launch `programs` copies of the function, without synchronizing."""
        if not programs:
            return
        if INTERPRETED:
            interpret = functools.partial(self._interpret, constants)
            replay.launch(interpret, programs, args, args[0], takes_arrays=True)
            return
        like = next(x for _, x in _list_leaves(args) if _is_array(x))
        types = _get_argument_type(args)
        key = (get_framework(like).get_device_index(like), types, warps, *constants.items())
        if key not in self._launchers:
            with get_framework(like).select_device(key[0]):
                self._launchers[key] = load_kernel(self._compile(types, warps, constants))
        values = (*_unwrap_constants(args), *constants.values())
        replay.launch(self._launchers[key], programs, values, like, takes_arrays=False)

    def _interpret(self, constants: dict[str, Any], programs: int, _: int, args: Any) -> None:
        with np.errstate(all="ignore"):
            values = replay.map_entries(lambda x: x.value if type(x) is Variable else x, args)
            self.function[(programs,)](*values, **constants)

    def _compile(self, types: tuple[Any, ...], warps: int, constants: dict[str, Any]) -> Any:
        names, leaves = self.function.arg_names, dict(_list_leaves(types))
        signature = _format_signature((*types, *[None] * len(constants)))
        fixed = {path: kind for path, kind in leaves.items() if not isinstance(kind, str)}
        aligned = [path for path, kind in leaves.items() if str(kind).endswith(":16")]
        source = ASTSource(
            self.function,
            dict(zip(names, signature, strict=True)),
            fixed | constants,
            {path: [["tt.divisibility", 16]] for path in aligned},
        )
        return triton.compile(source, options={**_OPTIONS, "num_warps": warps})


def load_kernel(compiled: Any) -> replay.Launcher:
    """Load a compiled kernel on the current device, and return its launcher.

    This is what ``compiled[grid](...)`` calls, less the profiler's hooks.
    """
    run = compiled.run
    handles = compiled.function, compiled.packed_metadata, None, None, None

    def launch_kernel(programs: int, stream: int, args: Sequence[Any]) -> None:
        run(programs, 1, 1, stream, *handles, *args)

    # The destructor of `compiled` unloads its module, which would invalidate the function handle.
    vars(launch_kernel)["compiled"] = compiled
    return launch_kernel


def _is_array(x: Any) -> bool:
    return is_torch(x) or compat.is_cupy_array(x)


def _get_argument_type(x: Any) -> Any:
    """Return an argument's type in Triton's notation, or the constant that it is."""
    kind = type(x.value if type(x) is Variable else x)
    if kind in _NUMBERS:
        return _NUMBERS[kind]
    if kind is tuple:
        return tuple(map(_get_argument_type, x))
    if x is None or x is _ONE:
        return None if x is None else 1
    alignment = "" if get_framework(x).get_address(x) % 16 else ":16"
    return _POINTERS[get_dtype_name(x.dtype)] + alignment


def _unwrap_constants(x: Any) -> Any:
    return tuple(map(_unwrap_constants, x)) if type(x) is tuple else 1 if x is _ONE else x


def _list_leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    if isinstance(tree, tuple):
        for position, branch in enumerate(tree):
            yield from _list_leaves(branch, (*path, position))
    else:
        yield path, tree


def _format_signature(types: Any) -> Any:
    if isinstance(types, tuple):
        return tuple(map(_format_signature, types))
    return types.removesuffix(":16") if isinstance(types, str) else "constexpr"


@Kernel
def _write_zero(target: tl.tensor) -> None:
    tl.store(target, 0)
