"""Imports the compiled engines on first use. Each loader raises an error that names the cause."""

from types import ModuleType

from anchorcore_backends.arrays import Array, is_torch
from anchorcore_backends.engines.locks import COMPILER_LOCK
from anchorcore_backends.engines.numpy import NumpyEngine
from anchorcore_backends.engines.protocol import Engine, HostEngine

MIN_TRITON_VERSION = (3, 6)

#: The primitives of `detect` and `nms`. The NumPy engine runs them while their loops compile.
_NONBLOCKING_METHODS = ("select_candidates", "suppress_rows", "suppress_candidates", "gather_rows")


def load_numba_engine(*, forced: bool) -> HostEngine:
    """Return the Numba engine. Unless `forced`, post-processing does not wait for the compiler."""
    with COMPILER_LOCK:
        import numba

        if numba.config.DISABLE_JIT:
            raise RuntimeError("NUMBA_DISABLE_JIT is set")
        from anchorcore_backends.engines.numba import NumbaEngine
        from anchorcore_backends.engines.numba.background import add_fallback

    engine = NumbaEngine()
    for name in () if forced else _NONBLOCKING_METHODS:
        setattr(engine, name, add_fallback(getattr(engine, name), getattr(NumpyEngine(), name)))
    return engine


def load_precompiler() -> ModuleType:
    """Return the module that compiles the Numba engine's loops ahead of time."""
    load_numba_engine(forced=True)
    from anchorcore_backends.engines.numba import precompile

    return precompile


def load_triton_engine(like: Array, *, forced: bool) -> Engine:
    """Return the Triton engine, after a trial launch on the device of `like`."""
    if is_torch(like):
        import torch

        if torch.version.hip is not None:
            raise RuntimeError("its kernels need an NVIDIA GPU, and this torch is built for ROCm")
    import triton

    if tuple(map(int, triton.__version__.split(".")[:2])) < MIN_TRITON_VERSION:
        version = ".".join(map(str, MIN_TRITON_VERSION))
        raise RuntimeError(f"it needs Triton {version} or later, got {triton.__version__}")
    if triton.knobs.runtime.interpret and not forced:
        raise RuntimeError("TRITON_INTERPRET is set")
    from anchorcore_backends.engines.triton import TritonEngine, runtime

    runtime.validate_device(like)
    return TritonEngine()
