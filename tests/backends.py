"""The array libraries and engines that tests run on."""

import dataclasses
import functools
import importlib
import importlib.util
import os

import numpy as np

from anchorcore_backends.arrays import get_device, get_namespace, to_numpy

#: Each library, with the engines that apply to it. "portable" on CPU tensors is the code that
#: CUDA tensors run.
ENGINES = {
    "numpy": ["array", "numba"],
    "torch": ["array", "numba", "portable"],
    "strict": ["array"],
    "jax": ["array"],
    "cuda": ["array", "triton"],
    "cupy": ["array", "triton"],
}
_MODULES = {"strict": "array_api_strict", "cuda": "torch"}


@functools.cache
def is_present(name):
    if importlib.util.find_spec(_MODULES.get(name, name)) is None:
        return False
    if name in ("cuda", "cupy"):
        try:
            return importlib.import_module(_MODULES.get(name, name)).cuda.is_available()
        except RuntimeError:  # CuPy without a driver
            return False
    return True


@dataclasses.dataclass(frozen=True)
class Backend:
    library: str
    engine: str

    def __str__(self):
        return f"{self.library}-{self.engine}"

    @property
    def module(self):
        return importlib.import_module(_MODULES.get(self.library, self.library))

    def __call__(self, values, dtype=None):
        """Create an array of this backend. Lists of floats become float32; dtypes are kept."""
        x = np.array(values, dtype)
        if dtype is None and not isinstance(values, np.ndarray) and x.dtype == np.float64:
            x = x.astype(np.float32)
        match self.library:
            case "numpy":
                x.flags.writeable = False  # inputs are never changed
                return x
            case "torch" | "cuda":
                return self.module.from_numpy(x).to("cuda" if self.library == "cuda" else "cpu")
            case "strict":
                return self.module.asarray(x, device=self.module.Device("device1"))
            case "jax":
                return self.module.numpy.asarray(x)
        return self.module.asarray(x)

    def floats(self, values):
        return self(values, np.float32)

    def numpy(self, x):
        """Convert a result to NumPy, after checking that it stayed in this library and device."""
        prototype = self(0.0)
        assert get_namespace(x) is get_namespace(prototype), type(x)
        assert get_device(x) == get_device(prototype)
        return to_numpy(x)

    def assert_equal(self, actual, expected):
        actual, expected = self.numpy(actual), np.asarray(expected)
        assert actual.shape == expected.shape
        np.testing.assert_array_equal(actual, expected)

    def assert_close(self, actual, expected, rtol=1e-5, atol=1e-6):
        actual, expected = self.numpy(actual), np.asarray(expected)
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


BACKENDS = [
    Backend(library, engine)
    for library, engines in ENGINES.items()
    for engine in engines
    if is_present(library) and (engine not in ("numba", "triton") or is_present(engine))
]

#: Where the GPU kernels run. With no GPU that is Triton's interpreter, on CPU tensors. It is slow,
#: so the other tests use it only if ``TRITON_INTERPRET=1`` is set.
KERNEL_BACKENDS = [backend for backend in BACKENDS if backend.engine == "triton"]
if is_present("torch") and is_present("triton") and not KERNEL_BACKENDS:
    KERNEL_BACKENDS = [Backend("torch", "triton")]
    if os.environ.get("TRITON_INTERPRET") == "1":
        BACKENDS += KERNEL_BACKENDS
    else:  # Triton reads this when first imported. Not "1", since parallel workers inherit it.
        os.environ["TRITON_INTERPRET"] = "true"
    importlib.import_module("tests.engines.interpreter").install()
