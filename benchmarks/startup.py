"""Time the import, and first calls with an empty and a warm cache, each in a new process."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile

from benchmarks.tables import format_number

SCRIPT = """
import time
start = time.perf_counter()
import numpy as np
import anchorcore as ac
imported = time.perf_counter()
scores, boxes = np.float32(range(99)), np.float32([[0, 0, 4, 3]] * 99)
output = np.zeros((1, 84, 8400), np.float32)
output[0, :5, :99] = 0.5
rotated = np.float32([[0, 0, 4, 3, 1]] * 99)
{}
print(imported - start, time.perf_counter() - imported)
"""
CALLS = {
    "convert": "ac.convert(boxes, 'xyxy', 'xywh')",
    "iou": "ac.iou(boxes, boxes)",
    "nms": "ac.nms(boxes, scores, 0.5)",
    "detect": "ac.detect(boxes[None], scores[None, :, None])",
    "yolo.detect": "ac.yolo.detect(output, version='v8', num_classes=80)",
    "assign.max_iou": "ac.assign.max_iou(boxes, boxes)",
    "rotated.iou": "ac.rotated.iou(rotated, rotated)",
    "rotated.nms": "ac.rotated.nms(rotated, scores, 0.5)",
}


def time_first_call(call, cache_directory, engine="numba"):
    """Return the seconds of the import and of `call`. A forced engine waits for the compiler."""
    command = [sys.executable, "-c", SCRIPT.format(call)]
    variables = {"NUMBA_CACHE_DIR": cache_directory, "ANCHORCORE_ENGINE": engine}
    options = {"env": os.environ | variables, "stdout": subprocess.PIPE, "process_group": 0}
    with subprocess.Popen(command, **options) as process:
        output, _ = process.communicate()
    with contextlib.suppress(ProcessLookupError):  # its compiler would slow the next measurement
        os.killpg(process.pid, signal.SIGKILL)
    return [float(x) for x in output.split()]


def main():
    print("| First call (s) | Empty cache | Empty cache, `numba` forced | Warm cache |")
    print("|---|--:|--:|--:|")
    imports = []
    for name, call in CALLS.items():
        with tempfile.TemporaryDirectory() as directory:
            _, default = time_first_call(call, directory, engine="")
        with tempfile.TemporaryDirectory() as directory:
            timings = [time_first_call(call, directory) for _ in range(4)]
        import_seconds, (cold, *warm) = zip(*timings, strict=True)
        imports += import_seconds
        cells = " | ".join(format_number(seconds, 2) for seconds in (default, cold, min(warm)))
        print(f"| `{name}` | {cells} |", flush=True)
    print(f"\n`import anchorcore`, NumPy included, takes {format_number(min(imports), 2)} s.")


if __name__ == "__main__":
    main()
