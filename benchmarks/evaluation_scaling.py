"""Measure how the time and the memory of COCO evaluation grow with the dataset.

Prints a Markdown table, and fails if the first workload allocates more than its limit.
"""

import sys
import time
import tracemalloc

from benchmarks.suites.metrics import evaluate_arrays, generate_workload

LIMIT_MEGABYTES = 100

#: The arguments of `generate_workload`, and `max_detections`.
WORKLOADS = {
    "5,000 images, 500,000 detections": ((5000,), 100),
    "50,000 images, 5,000,000 detections": ((50_000,), 100),
    "5,000 images, 500,000 detections, 1,203 classes": ((5000, 1203), 100),
    "83 images of 2,000 objects, 498,000 detections, 1 class": ((83, 1, 2000, 6000), 6000),
}


def measure_workload(arguments, max_detections):
    """Return the least CPU seconds of three calls, and one call's peak megabytes."""
    work, seconds = generate_workload(*arguments), []
    for _ in range(3):
        start = time.process_time()
        evaluate_arrays(work, max_detections)
        seconds.append(time.process_time() - start)
    tracemalloc.start()
    evaluate_arrays(work, max_detections)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return min(seconds), peak / 1e6


def main():
    print("| Workload | CPU seconds | Peak MB, with the result |\n|---|--:|--:|")
    peaks = []
    for name, workload in WORKLOADS.items():
        seconds, megabytes = measure_workload(*workload)
        peaks.append(megabytes)
        print(f"| {name} | {seconds:.3f} | {megabytes:.0f} |", flush=True)
    sys.exit(peaks[0] > LIMIT_MEGABYTES)


if __name__ == "__main__":
    main()
