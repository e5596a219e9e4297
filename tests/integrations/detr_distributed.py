"""Runs two training processes, and asserts in each. The argument is a temporary directory."""

import multiprocessing
import os
import sys
from pathlib import Path

import torch
from torch import distributed
from torch.nn.parallel import DistributedDataParallel

from anchorcore.integrations.transformers import patch_model, restore_model
from tests.integrations.detr_models import assert_steps_close, create_batch, create_model, run_step


def check_empty_rank(model, rank):
    """Rank 1 has no objects. Its keys and collectives are those of the unpatched model."""
    batch = create_batch([0, 0] if rank else [2, 3], seed=rank)
    parallel = DistributedDataParallel(model, find_unused_parameters=True)
    expected = run_step(parallel, batch)
    patch_model(model)
    assert_steps_close(run_step(parallel, batch), expected)
    patch_model(model, average_counts=True)
    assert run_step(parallel, batch)[0].loss.isfinite()
    restore_model(model)


def compute_mean_l1_loss(model, rank):
    """Rank 0 has 1 object and an L1 sum of 2; rank 1 has 9 objects and a sum of 9."""
    count, size = (9, 0.6) if rank else (1, 0.85)
    boxes = torch.full((count, 4), 0.35 if rank else 0.1)
    boxes[:, 2:] = 0.35 if rank else 0.6
    pred_boxes = torch.full((1, 10, 4), size)
    labels = [{"class_labels": torch.zeros(count, dtype=torch.int64), "boxes": boxes}]
    logits = torch.zeros(1, 10, model.config.num_labels + 1)
    loss = model.loss_function(logits, labels, "cpu", pred_boxes, model.config)[1]["loss_bbox"]
    distributed.all_reduce(loss)
    return round(float(loss) / 2, 4)


def run_rank(rank, directory, models):
    address = (Path(directory) / "store").as_uri()
    distributed.init_process_group("gloo", init_method=address, rank=rank, world_size=2)
    for model in models:
        check_empty_rank(model, rank)
    model = models[0]
    model.config.auxiliary_loss = False
    assert compute_mean_l1_loss(patch_model(model), rank) == 1.5
    assert compute_mean_l1_loss(patch_model(model, average_counts=True), rank) == 1.1

    import accelerate

    os.environ |= dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank))
    os.environ |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2")
    assert accelerate.PartialState(cpu=True).num_processes == 2
    assert compute_mean_l1_loss(patch_model(model), rank) == 1.1
    distributed.destroy_process_group()


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    models = [create_model(name) for name in ("Detr", "RTDetr")]
    context = multiprocessing.get_context("fork")  # importing transformers again takes seconds
    processes = [
        context.Process(target=run_rank, args=(rank, sys.argv[1], models), daemon=True)
        for rank in range(2)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout=120)
    sys.exit(any(process.exitcode != 0 for process in processes))


if __name__ == "__main__":
    main()
