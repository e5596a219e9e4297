"""One comparison: check that the results agree, then time all implementations interleaved."""

import dataclasses
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

import anchorcore as ac
from benchmarks.results import MEMORY_PEER, Result


def assert_close(ours, theirs):
    """Require equal shapes and integers, and floats that agree to float32 accuracy."""
    if isinstance(ours, tuple | list):
        for pair in zip(ours, theirs, strict=True):
            assert_close(*pair)
        return
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    assert ours.shape == theirs.shape, (ours.shape, theirs.shape)
    tolerance = 1e-4 if ours.dtype.kind == "f" else 0
    np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance)


@dataclasses.dataclass
class Peer:
    """Another library's call, with its inputs bound in the form that is fastest for it."""

    call: Callable[[], Any]
    check: Callable[[Any, Any], None] = assert_close  # gets our result from NumPy, then the peer's


@dataclasses.dataclass
class Case:
    """One workload. `ours` is timed on `inputs`, and again with tensors for their arrays.

    A case without `peers` is compared with memory speed, and its `floor` does not apply.
    """

    name: str
    ours: Callable[..., Any]
    inputs: tuple
    peers: dict[str, Peer] = dataclasses.field(default_factory=dict)
    floor: float | None = None  # the target: the minimum ratio to the fastest peer
    engine: str = "numba"


class Schedule(NamedTuple):
    """How long each call is timed."""

    round_count: int
    round_seconds: float  # a call repeats for this long in each round
    timeout: float  # a call that has run for this many seconds skips the remaining rounds


FULL_SCHEDULE = Schedule(round_count=5, round_seconds=0.02, timeout=1.5)
QUICK_SCHEDULE = Schedule(round_count=3, round_seconds=0.008, timeout=0.15)
VARIANT_SCHEDULE = Schedule(round_count=3, round_seconds=0.02, timeout=0.3)


class Variant(NamedTuple):
    """Another form of a case: a conversion of its arrays, and the engine."""

    convert: Callable[[np.ndarray], np.ndarray]
    engine: str


VARIANTS = {
    "float64": Variant(lambda x: x.astype(np.float64) if x.dtype == np.float32 else x, "numba"),
    "Strided": Variant(lambda x: np.stack([x, x], axis=-1)[..., 0], "numba"),
    "No Numba": Variant(lambda x: x, "array"),
}


def convert_arrays(x, convert):
    """Apply `convert` to the arrays in `x`, including those in lists and in `Anchors`."""
    if type(x) in (tuple, list):
        return type(x)(convert_arrays(item, convert) for item in x)
    if isinstance(x, ac.anchors.Anchors):
        names = ("boxes", "centers", "strides")
        return dataclasses.replace(x, **{name: convert(getattr(x, name)) for name in names})
    return convert(x) if isinstance(x, np.ndarray) else x


def as_tensors(x):
    return convert_arrays(x, torch.from_numpy)


def list_arrays(x):
    """List the non-empty arrays in some inputs or results."""
    if dataclasses.is_dataclass(x):
        x = list(vars(x).values())
    if isinstance(x, tuple | list):
        return [array for item in x for array in list_arrays(item)]
    return [x] if isinstance(x, np.ndarray) and x.size else []


def create_memory_peer(inputs, result):
    """Create a peer that only reads `inputs` and writes arrays as large as those of `result`."""
    sources = list_arrays(inputs)
    outputs = [x for x in list_arrays(result) if not any(x is source for source in sources)]

    def read_and_write():
        return [x.max() for x in sources], [np.ones(x.shape, x.dtype) for x in outputs]

    return Peer(read_and_write, lambda *_: None)


def bind_inputs(case, inputs):
    """Return our call on NumPy arrays, and on tensors."""
    tensors = as_tensors(inputs)
    return [lambda: case.ours(*inputs), lambda: case.ours(*tensors)]


def time_interleaved(calls, schedule=FULL_SCHEDULE):
    """Time `calls` in interleaved rounds, and return the median seconds of each."""
    durations = [[] for _ in calls]
    for _ in range(schedule.round_count):
        for call, samples in zip(calls, durations, strict=True):
            if sum(samples) >= schedule.timeout:
                continue
            now = time.perf_counter()
            deadline = now + schedule.round_seconds
            while now < deadline:
                start = time.perf_counter()
                call()
                now = time.perf_counter()
                samples.append(now - start)
    return [statistics.median(samples) for samples in durations]


def measure_case(case, schedule=FULL_SCHEDULE, *, with_variants=False):
    """Check `case` against its peers, and time it."""
    ours = bind_inputs(case, case.inputs)
    with ac.engine(case.engine):
        result, _ = (call() for call in ours)
        peers = case.peers or {MEMORY_PEER: create_memory_peer(case.inputs, result)}
        for name, peer in peers.items():
            try:
                peer.check(result, peer.call())
            except AssertionError as error:
                raise AssertionError(f"{case.name}: {name} gives a different result") from error
        numpy_seconds, torch_seconds, *peer_seconds = time_interleaved(
            [*ours, *(peer.call for peer in peers.values())], schedule
        )
    has_variants = with_variants and case.engine == "numba" and list_arrays(case.inputs)
    return Result(
        name=case.name,
        numpy=numpy_seconds,
        torch=torch_seconds,
        peers=dict(zip(peers, peer_seconds, strict=True)),
        floor=case.floor if case.peers else None,
        variants=measure_variants(case, schedule) if has_variants else {},
    )


def measure_variants(case, schedule):
    seconds, schedule = {}, Schedule(*map(min, schedule, VARIANT_SCHEDULE))
    for name, variant in VARIANTS.items():
        with ac.engine(variant.engine):
            calls = bind_inputs(case, convert_arrays(case.inputs, variant.convert))
            calls[0]()  # compiles
            seconds[name] = max(time_interleaved(calls, schedule))
    return seconds
