"""Evaluate on two processes with torch.distributed, and on Dask. Both give the same AP.

python -m examples.distributed_evaluation
"""

import functools
import tempfile
from pathlib import Path

import numpy as np

import anchorcore as ac

IMAGE_COUNT, CLASS_COUNT, WORLD_SIZE = 15, 3, 2


def load_image(image_id):
    """Stand in for a dataset and a detector: return an image's detections, boxes and labels."""
    rng = np.random.default_rng(image_id)
    boxes = ac.convert(rng.uniform(20, 200, (6, 4)), "xywh", "xyxy")
    pred_boxes, scores = boxes + rng.normal(0, 6, boxes.shape), rng.random((6, CLASS_COUNT))
    labels = (scores + rng.normal(0, 0.2, scores.shape)).argmax(axis=1)
    return ac.detect(pred_boxes[None], scores[None].round(1))[0], boxes, labels


def evaluate_images(image_ids):
    evaluator = ac.metrics.Evaluator(CLASS_COUNT)
    evaluator.update(*zip(*map(load_image, image_ids), strict=True), image_ids=image_ids)
    return evaluator


def merge_evaluators(evaluators):
    return functools.reduce(
        ac.metrics.Evaluator.merge, evaluators, ac.metrics.Evaluator(CLASS_COUNT)
    )


def run_rank(rank, store_path):
    import torch.distributed as dist
    from torch.utils.data import DistributedSampler

    store = dist.FileStore(store_path, WORLD_SIZE)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=WORLD_SIZE)
    # The sampler repeats an image, so that both ranks get eight.
    evaluator = evaluate_images(list(DistributedSampler(range(IMAGE_COUNT))))
    evaluators = [None] * dist.get_world_size()
    dist.all_gather_object(evaluators, evaluator)  # the only collective; every rank calls it
    result = merge_evaluators(evaluators).compute()
    if rank == 0:
        print(f"torch.distributed: AP {result.ap!r}, repeats {result.repeated_image_count}")
    dist.destroy_process_group()


def run_torch():
    import torch.multiprocessing

    with tempfile.TemporaryDirectory() as directory:
        torch.multiprocessing.spawn(run_rank, (str(Path(directory, "store")),), WORLD_SIZE)


def run_dask():
    import dask

    chunks = np.array_split(np.arange(IMAGE_COUNT), 4)
    evaluators = [dask.delayed(evaluate_images)(chunk.tolist()) for chunk in chunks]
    evaluator = dask.delayed(merge_evaluators)(evaluators).compute(scheduler="threads")
    print(f"Dask: AP {evaluator.compute().ap!r}")


if __name__ == "__main__":
    print(f"One process: AP {evaluate_images(list(range(IMAGE_COUNT))).compute().ap!r}", flush=True)
    run_torch()
    run_dask()
