"""One comparison on a GPU: check that the answers agree, then time both with CUDA events."""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.tables import format_number

HEADER = "| Work | Ours, ms | Peer | Its ms | Ratio | Floor |\n|---|--:|---|--:|--:|--:|"


@dataclasses.dataclass
class Case:
    name: str
    ours: Callable[[], Any]
    peer_name: str
    peer: Callable[[], Any]
    agree: Callable[[Any, Any], bool]  # gets our result, then the peer's
    floor: float | None = None  # the least ratio of the peer's time to ours


def measure_milliseconds(call, repeats=30, time_limit=500):
    """Return the median time from the start of a call on an idle GPU to the end of its work."""
    times = []
    while len(times) < 6 or (len(times) < repeats + 3 and sum(times[3:]) < time_limit):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        start.record()
        call()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times[3:])


def report_cases(cases, timer=measure_milliseconds):
    """Print a row for each case. Return the names of those that disagreed or missed their floor."""
    failed = []
    for case in cases:
        faults = [] if case.agree(case.ours(), case.peer()) else ["**another answer**"]
        ours, theirs = timer(case.ours), timer(case.peer)
        if case.floor is not None and theirs / ours < case.floor:
            faults.append("**missed**")
        floor = " ".join([f"{format_number(case.floor, 2)}x" if case.floor else "", *faults])
        ratio = f"{format_number(theirs / ours, 2)}x"
        cells = case.name, format_number(ours), case.peer_name, format_number(theirs), ratio, floor
        print(f"| {' | '.join(cells)} |", flush=True)
        failed += [case.name] * bool(faults)
    return failed
