"""Detection losses, each fused into a few passes over the predictions, with gradients.

No dense target or unreduced loss is allocated. Predictions may have any strides, and a GPU reads
half precision in place. Results are float32, or float64 for float64 predictions.
"""

from anchorcore.losses.box_loss import compute_box_loss
from anchorcore.losses.class_loss import compute_class_loss
from anchorcore.losses.detr import DetrLoss, compute_detr_loss
from anchorcore.losses.yolo_loss import YoloLoss, compute_yolo_loss

__all__ = [
    "DetrLoss",
    "YoloLoss",
    "compute_box_loss",
    "compute_class_loss",
    "compute_detr_loss",
    "compute_yolo_loss",
]
