"""anchorcore's assignment, losses and post-processing inside torchvision's detectors.

Importing this module imports torchvision.
"""

import torch
import torchvision
from torchvision.models import detection

from anchorcore.integrations._patching import (
    apply_patch,
    remove_patch,
    select_by_model_type,
    validate_version,
)
from anchorcore.integrations.torchvision import faster_rcnn, fcos, retinanet, ssd

__all__ = ["patch_model", "restore_model"]

_ADAPTERS = {
    detection.RetinaNet: retinanet.create_replacements,
    detection.FCOS: fcos.create_replacements,
    detection.ssd.SSD: ssd.create_replacements,
    detection.FasterRCNN: faster_rcnn.create_replacements,
}


def patch_model[M: torch.nn.Module](model: M) -> M:
    """Replace a detector's assignment, loss and post-processing, in place, and return it.

    Inputs, results and ``state_dict`` stay the same, and no other instance changes. Thresholds and
    other settings are still read from the model at each call. A model that cannot be reproduced,
    such as one with a custom matcher or loss, raises an error and stays as it was.

    Args:
        model: A RetinaNet (v1 or v2), FCOS, SSD, SSDlite or Faster R-CNN, not yet wrapped in
            ``DistributedDataParallel`` or ``torch.compile``.
    """
    validate_version(torchvision, minimum=(0, 26), below=(0, 30))
    apply_patch(model, select_by_model_type(model, _ADAPTERS)(model))
    return model


def restore_model[M: torch.nn.Module](model: M) -> M:
    """Undo `patch_model`, in place, and return the model. A model without a patch is unchanged."""
    remove_patch(model)
    return model
