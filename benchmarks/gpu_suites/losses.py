"""Frameworks' losses through the integrations, and whole training steps, in float32."""

import itertools

from benchmarks.gpu_harness import Case
from benchmarks.training_workloads import (
    generate_retinanet_workloads,
    generate_yolo_workloads,
    have_equal_results,
)


def cases(device):
    for workload in itertools.chain(
        generate_retinanet_workloads(device, image_count=8, step_image_count=8, step_size=800),
        generate_yolo_workloads(device, step_image_count=16, step_size=640),
    ):
        yield Case(**vars(workload), agree=have_equal_results)
