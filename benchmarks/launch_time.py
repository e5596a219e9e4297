"""Time the Python of a GPU launch beside small torch operations, with the launcher stubbed.

Run ``python -m benchmarks.launch_time``. It needs no GPU.
"""

import torch

import anchorcore as ac
from anchorcore import formulas
from anchorcore_backends import dispatch, primitives
from benchmarks import inputs
from benchmarks.harness import time_interleaved
from tests.engines.compile_kernels import stub_device


def main():
    boxes = torch.from_numpy(inputs.generate_boxes(100))
    points = ac.anchors.points(640, (8, 16, 32), like=boxes)
    objects, labels = (
        torch.from_numpy(inputs.generate_objects(16, 20)),
        torch.zeros(16, 20, dtype=int),
    )
    pred_boxes, pred_probs = points.boxes.expand(16, -1, -1), torch.empty(16, len(points), 80)
    with stub_device(lambda *_, **__: None):
        engine = dispatch.select_engine([boxes])[0]
        calls = {
            "Five torch operations": lambda: (((boxes + boxes) * boxes - boxes) / boxes).abs(),
            "One launch of the engine": lambda: engine.map_rows(formulas.iou, (boxes, boxes), ()),
            "One launch with dispatch": lambda: primitives.map_rows(formulas.iou, boxes, boxes),
            "`aligned_iou`": lambda: ac.aligned_iou(boxes, boxes),
            "`iou`": lambda: ac.iou(boxes, boxes),
            "`task_aligned`, 5 launches": lambda: ac.assign.task_aligned(
                points, objects, labels, pred_boxes, pred_probs
            ),
        }
        for name, seconds in zip(calls, time_interleaved(list(calls.values())), strict=True):
            print(f"| {name} | {seconds * 1e6:.1f} µs |")


if __name__ == "__main__":
    main()
