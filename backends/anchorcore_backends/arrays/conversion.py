"""Converts a public function's arguments to one library, one device and one float dtype.

No check synchronizes a GPU.
"""

import sys
from collections.abc import Sequence
from types import NoneType
from typing import Any

import array_api_compat as compat
import numpy as np

from anchorcore_backends.arrays.creation import copy_constant
from anchorcore_backends.arrays.inspection import (
    Array,
    DType,
    get_device,
    get_index_dtype,
    get_namespace,
    has_float64,
    is_compiling,
    is_half,
    is_host_readable,
    is_torch,
)

_NUMPY_FLOATS = (np.dtype(np.float32), np.dtype(np.float64))
_NUMPY_PROTOTYPE = np.empty(0)


def is_array(x: object) -> bool:
    """Tell whether `x` is an array, rather than a number or a list."""
    if isinstance(x, np.ndarray) or is_torch(x):
        return True
    return not isinstance(
        x, (np.generic, list, tuple, int, float, NoneType)
    ) and compat.is_array_api_obj(x)


def as_floats(*peers: object, **named: object) -> Sequence[Array]:
    """Return the named arguments as arrays of one library, device and float dtype.

    float32 and float64 are kept. Narrower floats and integers of up to 16 bits count as float32,
    wider integers as float64 where the device has it, and the widest wins. Lists follow the
    arrays; with no array among them they follow the first array in `peers`, or become NumPy.
    """
    values = tuple(named.values())
    return values if _are_promoted(values) else _promote_floats(peers, named, keep_half=False)


def as_float_operands(*peers: object, **named: object) -> Sequence[Array]:
    """Do `as_floats` for a map or a reduction, which reads half-precision tensors in place."""
    values = tuple(named.values())
    return values if _are_promoted(values) else _promote_floats(peers, named, keep_half=True)


def widen_half(x: Any) -> Any:
    """Return a half-precision tensor as float32, and anything else as it is."""
    return x.float() if is_half(x) else x


def _promote_floats(
    peers: Sequence[object], named: dict[str, object], *, keep_half: bool
) -> list[Array]:
    arrays = {name: unwrap_array(name, x) for name, x in named.items() if is_array(x)}
    like = next((x for x in (*arrays.values(), *peers) if is_array(x)), _NUMPY_PROTOTYPE)
    xp = get_namespace(like)
    for name, x in arrays.items():
        _validate_device(name, x, like, next(iter(arrays)))
    is_wide = [_is_wide(name, x) for name, x in arrays.items()] or [like is _NUMPY_PROTOTYPE]
    dtype = xp.float64 if any(is_wide) and has_float64(like) else xp.float32
    keep_half = keep_half and dtype == xp.float32
    arrays = {
        name: x if keep_half and is_half(x) else _cast(x, dtype) for name, x in arrays.items()
    }
    return [
        arrays[name] if name in arrays else _convert_lists(name, x, like, dtype)
        for name, x in named.items()
    ]


def unwrap_array(name: str, x: Any) -> Array:
    """Return a plain array. Refuse a subclass whose metadata changes what its numbers mean."""
    if isinstance(x, np.ndarray):
        if type(x) is not np.ndarray and np.ma.is_masked(x):
            raise ValueError(
                f"{name} has masked entries: drop or fill them, as with .filled(np.nan)"
            )
        if unit := getattr(x, "unit", None) or getattr(x, "units", None):
            raise TypeError(f"{name} must be a plain array, got a quantity in {unit}")
        return x
    return unwrap_boxes(name, x, "xyxy")


def unwrap_boxes(name: str, x: Any, box_format: str) -> Any:
    """Return torchvision's `BoundingBoxes`, which must be in `box_format`, as a plain tensor."""
    if not type(x).__module__.startswith("torchvision.tv_tensors"):
        return x
    if hasattr(x, "format") and x.format.value != box_format.upper():
        raise ValueError(
            f"{name} has torchvision's format {x.format.value}, and must be {box_format}: "
            "convert it first, with ac.convert or ac.rotated.convert"
        )
    return x.as_subclass(sys.modules["torch"].Tensor)


def as_floats_like(name: str, x: object, like: Array) -> Array:
    """Return sizes, thresholds and such in the dtype of `like`, which they do not widen."""
    return _convert_like(name, x, like, like.dtype)


def as_integers(name: str, x: object, like: Array) -> Array:
    """Return labels or indices as int64 beside `like`. Floats, as label rows hold, are whole."""
    dtype = get_index_dtype(like)
    if type(x) is not type(like) or getattr(x, "dtype", None) != dtype:
        _validate_whole_numbers(name, x, like)
    return _convert_like(name, x, like, dtype)


def _validate_whole_numbers(name: str, x: Any, like: Array) -> None:
    if not is_array(x):
        if is_compiling(like):
            return
        x = _convert_lists(name, x, _NUMPY_PROTOTYPE, np.float64)
    elif is_torch(x) and x.is_floating_point() and is_host_readable(x):
        x = x.detach().double().numpy()
    if isinstance(x, np.ndarray) and x.dtype.kind == "f":
        fractions = x[np.isfinite(x) & (x != np.floor(x))]
        if len(fractions):
            raise ValueError(f"{name} must be whole numbers, got {fractions[0]:g}")


def as_mask(name: str, x: object, like: Array) -> Array:
    """Return a mask as booleans beside `like`. Anything but zero is true."""
    return _convert_like(name, x, like, get_namespace(like).bool)


def _are_promoted(values: tuple[Any, ...]) -> bool:
    """Recognize the usual call cheaply: small inputs spend most of their time on validation."""
    first = values[0]
    kind = type(first)
    if kind is np.ndarray:
        floats = _NUMPY_FLOATS
    elif (torch := sys.modules.get("torch")) is not None and kind is torch.Tensor:
        floats = (torch.float32, torch.float64)
    else:
        return False
    dtype = first.dtype
    for x in values[1:]:
        if type(x) is not kind or x.dtype is not dtype or x.device != first.device:
            return False
    return dtype in floats


def _convert_like(name: str, x: Any, like: Array, dtype: DType) -> Array:
    if not is_array(x):
        return _convert_lists(name, x, like, dtype)
    x = unwrap_array(name, x)
    _validate_device(name, x, like)
    if isinstance(x, np.ndarray) and x.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, got dtype {x.dtype}")
    return _cast(x, dtype)


def _cast(x: Array, dtype: DType) -> Array:
    if isinstance(x, np.ndarray):
        return np.asarray(x, dtype)  # also sheds subclasses, such as matrix
    return x if x.dtype == dtype else get_namespace(x).astype(x, dtype)


def _convert_lists(name: str, x: object, like: Array, dtype: DType) -> Array:
    if is_compiling(like):  # torch.compile cannot trace the check of the dtype
        return copy_constant(x, like, dtype)
    expected = f"{name} must be an array or evenly nested lists of numbers"
    try:
        parsed = np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(f"{expected}, got a {type(x).__name__} that is not: {error}") from None
    if parsed.dtype.kind not in "biuf":
        raise TypeError(f"{expected}, got {x!r:.60}")
    return copy_constant(parsed, like, dtype)


def _is_wide(name: str, x: Array) -> bool:
    """Tell whether the dtype of `x` holds numbers that float32 does not."""
    # By name, since bfloat16 and the float8 family are unknown to `isdtype`.
    dtype = getattr(x.dtype, "name", None) or str(x.dtype).rpartition(".")[2]
    if not dtype.startswith(("float", "bfloat", "int", "uint")):
        raise TypeError(f"{name} must hold real numbers, got dtype {dtype}")
    return dtype in ("float64", "float128", "int32", "uint32", "int64", "uint64")


def _validate_device(name: str, x: Array, like: Array, other: str = "the other arguments") -> None:
    if type(x) is not type(like) and get_namespace(x) is not get_namespace(like):
        expected, got = (type(array).__module__.partition(".")[0] for array in (like, x))
        raise TypeError(
            f"{name} must be a {expected} array like {other}, got a {got} array "
            "(functions that make anchors take like= to choose their library and device)"
        )
    here, there = get_device(x), get_device(like)
    if here is not None and there is not None and here != there:
        raise ValueError(f"{name} must be on device {there} like {other}, got {here}")
    # CuPy ignores device= when it creates arrays, so temporaries go to the current device.
    if type(x).__module__ == "cupy" and here != (current := sys.modules["cupy"].cuda.Device()):
        raise ValueError(
            f"{name} must be on the current device {current}, got {here}: "
            f"make the call inside `with {name}.device:`"
        )
