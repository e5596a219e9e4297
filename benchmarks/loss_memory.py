"""Measure the peak memory of each loss with its backward pass, against its gradients, on Linux.

Prints a Markdown table, and fails if a peak exceeds the gradients by more than 20%.
"""

import ctypes
import multiprocessing
import sys
from pathlib import Path

import torch

import anchorcore as ac
from benchmarks import inputs

MAX_RATIO = 1.2
M_MMAP_THRESHOLD = -3  # from glibc's malloc.h
IMAGE_COUNT = 8
#: The loss, its class count, the columns of its box head, and the dtype of both heads.
CASES = {
    "YOLO11": ("yolo", 80, 64, torch.float32),
    "YOLO11, bfloat16": ("yolo", 80, 64, torch.bfloat16),
    "YOLO26": ("yolo", 80, 4, torch.float32),
    "Focal and GIoU": ("focal", 91, 4, torch.float32),
    "Focal and GIoU, float16": ("focal", 91, 4, torch.float16),
    "Softmax and GIoU, 1,203 classes": ("softmax", 1203, 4, torch.float32),
}


def read_status_bytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


def measure_peak(kind, class_count, code_width, dtype):
    """Return the bytes of the gradients, and the peak above the memory in use before the call."""
    # Have large blocks returned at once, so that the peak counts arrays and not fragmentation.
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)
    boxes = torch.from_numpy(inputs.generate_objects(IMAGE_COUNT, 20))
    labels = torch.randint(1, class_count, boxes.shape[:-1])
    points = ac.anchors.points(640, [8, 16, 32], like=boxes)
    heads = [
        torch.rand(IMAGE_COUNT, width, len(points), dtype=dtype, requires_grad=True)
        for width in (code_width, class_count)
    ]

    def compute_gradients():
        codes, logits = (head.mT for head in heads)
        if kind == "yolo":
            total = sum(ac.losses.compute_yolo_loss(codes, logits, points, boxes, labels)[:3])
        else:
            match, coder = ac.assign.fcos(points, boxes), ac.coders.Distance(unit="strides")
            options = {"background": 0} if kind == "softmax" else {}
            total = ac.losses.compute_class_loss(logits, match, labels, kind=kind, **options)
            total = total + ac.losses.compute_box_loss(
                codes, match, boxes, kind="giou", coder=coder
            )
        return torch.autograd.grad(total, heads)

    with ac.engine("numba"):
        compute_gradients()
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
        before = read_status_bytes("VmRSS")
        gradients = compute_gradients()
    return sum(x.nbytes for x in gradients), read_status_bytes("VmHWM") - before


def main():
    print("| Loss | Gradients, MB | Peak, MB | Ratio |\n|---|--:|--:|--:|")
    ratios = []
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        for name, arguments in CASES.items():
            gradient_bytes, peak_bytes = pool.apply(measure_peak, arguments)
            ratios.append(peak_bytes / gradient_bytes)
            ratio = f"{ratios[-1]:.2f}" + " **missed**" * (ratios[-1] > MAX_RATIO)
            print(
                f"| {name} | {gradient_bytes / 1e6:.0f} | {peak_bytes / 1e6:.0f} | {ratio} |",
                flush=True,
            )
    sys.exit(max(ratios) > MAX_RATIO)


if __name__ == "__main__":
    main()
