"""Measure the memory that each assigner needs beyond its inputs and outputs, on Linux.

Prints a Markdown table, and fails if a limit is exceeded.
"""

import argparse
import ctypes
import multiprocessing
import resource
import sys
from functools import partial

import numpy as np

import anchorcore as ac
from benchmarks import inputs
from benchmarks.harness import as_tensors
from benchmarks.suites.assigners import ATSS_ANCHORS, FCOS_POINTS, LARGE, YOLO, create_head_inputs

#: The portable engine gets tensors, since it then works in the large tiles that a GPU has.
ENGINES = {"numba": tuple, "array": tuple, "portable": as_tensors}
IMAGE_COUNT, OBJECT_COUNT, LIMIT_MEGABYTES = 2, 1000, 200
M_MMAP_THRESHOLD = -3  # from glibc's malloc.h


def generate_cases(count):
    """Yield each name, assigner, its arguments with `count` objects an image, and its limit."""
    anchors = ac.anchors.retinanet(LARGE, convention="torchvision").boxes
    many_objects = anchors[:200_000], inputs.generate_objects(count * 5 // 2, image_size=LARGE)
    yield "`max_iou`, 200,000 anchors x 2,500 objects", ac.assign.max_iou, many_objects, 100

    objects, arguments = (
        inputs.generate_objects(IMAGE_COUNT, count, image_size=LARGE),
        create_head_inputs(YOLO, IMAGE_COUNT, count),
    )
    hungarian = partial(ac.assign.hungarian, image_size=640, class_cost="focal")
    for name, assigner, assigner_arguments in (
        ("`greedy`, 22,400 anchors", ac.assign.greedy, (ATSS_ANCHORS, objects)),
        ("`fcos`, 22,400 points", ac.assign.fcos, (FCOS_POINTS, objects)),
        ("`atss`, 22,400 anchors", ac.assign.atss, (ATSS_ANCHORS, objects)),
        ("`task_aligned`, 8,400 points", ac.assign.task_aligned, arguments),
        ("`simota`, 8,400 points", ac.assign.simota, arguments),
        ("`hungarian`, 8,400 queries", hungarian, arguments[1:]),
    ):
        yield (
            f"{name}, {IMAGE_COUNT} x {OBJECT_COUNT:,} objects",
            assigner,
            assigner_arguments,
            LIMIT_MEGABYTES,
        )


def get_peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure_peak(assigner, small, large, engine, pipe):
    """Send how far a large call raises this process's peak, after a small one has compiled."""
    # Have large blocks returned at once, so that the peak counts arrays and not fragmentation.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 17)
    with ac.engine(engine):
        assigner(*ENGINES[engine](small))
        before = get_peak_bytes()
        match = assigner(*ENGINES[engine](large))
    output_bytes = sum(np.asarray(x).nbytes for x in (match.index, match.ignored, match.quality))
    pipe.send(max(get_peak_bytes() - before - output_bytes, 0) / 1e6)


def measure_in_subprocess(*arguments):
    """Measure in a forked process, whose peak starts from the memory that is in use."""
    receiver, sender = multiprocessing.Pipe()
    process = multiprocessing.get_context("fork").Process(
        target=measure_peak, args=(*arguments, sender)
    )
    process.start()
    sender.close()
    megabytes = receiver.recv()
    process.join()
    return megabytes


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--match", default="", help="run only the cases whose name has this text")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    args, is_within_limits = parser.parse_args(), True
    print(
        f"| Work (MB) | {' | '.join(args.engines)} | Limit |\n|---|{'--:|' * len(args.engines)}--:|"
    )
    for (name, assigner, large, limit), (*_, small, _) in zip(
        generate_cases(OBJECT_COUNT), generate_cases(1), strict=True
    ):
        if args.match in name:
            sizes = [
                measure_in_subprocess(assigner, small, large, engine) for engine in args.engines
            ]
            cells = (f"{size:.0f}" + " **missed**" * (size > limit) for size in sizes)
            print(f"| {name} | {' | '.join(cells)} | {limit} |", flush=True)
            is_within_limits &= max(sizes) <= limit
    sys.exit(not is_within_limits)


if __name__ == "__main__":
    main()
