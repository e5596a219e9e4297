"""Time anchorcore beside its peers, and print a Markdown table for each suite."""

import argparse
import importlib
import os
import time
from pathlib import Path

from benchmarks.harness import FULL_SCHEDULE, QUICK_SCHEDULE, VARIANTS, measure_case
from benchmarks.peers import print_skipped_peers
from benchmarks.results import SUITE_NAMES, write_results
from benchmarks.tables import format_header, format_row


def parse_arguments():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"any of {', '.join(SUITE_NAMES)}; by default all"
    )
    parser.add_argument("--match", default="", help="run only the cases whose name has this text")
    parser.add_argument(
        "--wide", action="store_true", help="also time float64, strided and no Numba"
    )
    parser.add_argument("--quick", action="store_true", help="time fewer and shorter rounds")
    parser.add_argument("--json", type=Path, help="also save every time in this file")
    parser.add_argument(
        "--data",
        type=Path,
        default=os.environ.get("ANCHORCORE_DATA"),
        help="a directory of real labels and detector outputs; without it their cases are skipped",
    )
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITE_NAMES):
        parser.error(f"no such suite: {', '.join(sorted(unknown))}")
    return args


def run_suite(name, args):
    """Print the table of the suite `name`, and return its results."""
    schedule = QUICK_SCHEDULE if args.quick else FULL_SCHEDULE
    variant_names, results, start = list(VARIANTS) if args.wide else [], [], time.perf_counter()
    print(f"\n### {name}\n\n{format_header(variant_names)}")
    for case in importlib.import_module(f"benchmarks.suites.{name}").cases(args.data):
        if args.match in case.name:
            results.append(measure_case(case, schedule, with_variants=args.wide))
            print(format_row(results[-1], variant_names), flush=True)
    print(f"\n{len(results)} cases in {time.perf_counter() - start:.0f} s")
    print_skipped_peers()
    return results


def main():
    args, results_by_suite = parse_arguments(), {}
    for name in args.suites or SUITE_NAMES:
        results_by_suite[name] = run_suite(name, args)
        if args.json:
            write_results(args.json, results_by_suite)


if __name__ == "__main__":
    main()
