"""List the cases that are slower in the second of two ``python -m benchmarks --json`` files.

Cases are matched by name. The exit status is 1 if any is slower than the tolerance allows.
"""

import argparse
import sys
from pathlib import Path
from typing import NamedTuple

from benchmarks.results import read_results
from benchmarks.tables import format_number


class Regression(NamedTuple):
    case: str
    column: str  # "NumPy", "torch" or a variant
    before: float
    after: float
    peer_ratio: float | None  # after over before, for the same peer: a measure of the noise


def read_cases(path):
    return {result.name: result for results in read_results(path).values() for result in results}


def get_seconds(result):
    return {"NumPy": result.numpy, "torch": result.torch, **result.variants}


def find_regressions(before, after, tolerance):
    """List the times of `after` that exceed those of `before` by over `tolerance`, worst first."""
    regressions = []
    for name in before.keys() & after.keys():
        old, new = before[name], after[name]
        peer = min(old.peers.keys() & new.peers.keys(), key=old.peers.get, default=None)
        peer_ratio = None if peer is None else new.peers[peer] / old.peers[peer]
        old_seconds, new_seconds = get_seconds(old), get_seconds(new)
        regressions += [
            Regression(name, column, old_seconds[column], new_seconds[column], peer_ratio)
            for column in old_seconds.keys() & new_seconds.keys()
            if new_seconds[column] > old_seconds[column] * (1 + tolerance)
        ]
    return sorted(regressions, key=lambda row: (row.before / row.after, row.case, row.column))


def print_regressions(regressions):
    print("| Work (times in ms) | Column | Before | After | Change | Peer's change |")
    print("|---|---|--:|--:|--:|--:|")
    for row in regressions:
        times = f"{format_number(1e3 * row.before)} | {format_number(1e3 * row.after)}"
        peer_change = "" if row.peer_ratio is None else f"{row.peer_ratio - 1:+.0%}"
        change = f"{row.after / row.before - 1:+.0%}"
        print(f"| {row.case} | {row.column} | {times} | {change} | {peer_change} |")


def main(argv=None):
    parser = argparse.ArgumentParser("python -m benchmarks.compare", description=__doc__)
    parser.add_argument("before", type=Path)
    parser.add_argument("after", type=Path)
    parser.add_argument("--tolerance", type=float, default=0.1, help="a fraction; by default 0.1")
    args = parser.parse_args(argv)
    before, after = read_cases(args.before), read_cases(args.after)
    if not (common_count := len(before.keys() & after.keys())):
        parser.error(f"{args.before} and {args.after} have no case in common")
    if regressions := find_regressions(before, after, args.tolerance):
        print_regressions(regressions)
    slower_count = len({row.case for row in regressions})
    print(f"\n{slower_count} of {common_count} cases are more than {args.tolerance:.0%} slower.")
    if unmatched := [name for name in before if name not in after]:
        print(f"\nNot in {args.after}:\n", *(f"- {name}" for name in unmatched), sep="\n")
    return int(bool(regressions))


if __name__ == "__main__":
    sys.exit(main())
