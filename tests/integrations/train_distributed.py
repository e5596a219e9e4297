"""Two DDP processes, of which rank 1 has no objects. Each writes its gradients' errors as JSON."""

import datetime
import json
import sys
from pathlib import Path

import torch
from torch import distributed

from tests.integrations import torchvision_models, yolo_models

YOLO_NAMES = ["yolo26", "yolo11-obb"]
TORCHVISION_NAMES = ["retinanet", "fcos", "ssd", "faster_rcnn"]


def compute_gradient(name, object_counts, is_patched):
    """Return the mean gradient of a second step, which fails if the first missed a parameter."""
    from anchorcore.integrations.torchvision import patch_model
    from anchorcore.integrations.ultralytics import create_criterion

    if name in YOLO_NAMES:
        model, batch = (
            yolo_models.create_model(name),
            [yolo_models.create_batch(name, object_counts)],
        )
        model.criterion = create_criterion(model) if is_patched else None
    else:
        model = torchvision_models.create_model(name)
        model = patch_model(model) if is_patched else model
        batch = torchvision_models.create_batch(object_counts)
    parallel = torch.nn.parallel.DistributedDataParallel(model.train())
    for _ in range(2):
        parallel.zero_grad()
        losses = parallel(*batch)
        (losses[0].sum() if name in YOLO_NAMES else sum(losses.values())).backward()
    return torch.cat([x.grad.flatten() for x in model.parameters() if x.requires_grad])


def run_rank(rank, directory):
    torch.set_num_threads(1)
    store = distributed.FileStore(str(directory / "store"), 2)
    timeout = datetime.timedelta(minutes=5)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    errors = {}
    for name in YOLO_NAMES + TORCHVISION_NAMES:
        gradient, expected = (
            compute_gradient(name, (0, 0) if rank else (3, 5), x) for x in (True, False)
        )
        errors[name] = ((gradient - expected).abs().max() / expected.abs().max()).item()
    (directory / f"errors-{rank}.json").write_text(json.dumps(errors))
    distributed.destroy_process_group()


if __name__ == "__main__":
    # Forking spares each rank the import of the frameworks.
    torch.multiprocessing.start_processes(run_rank, (Path(sys.argv[1]),), 2, start_method="fork")
