"""RetinaNet, v1 and v2: focal and box losses over each image's positives, averaged over images."""

from typing import Any

import torch
from torchvision.models.detection import anchor_utils, retinanet

from anchorcore import losses
from anchorcore.integrations._patching import Replacement
from anchorcore.integrations.torchvision import components
from anchorcore.integrations.torchvision.components import ImageSizes, Tensors, require_methods
from anchorcore_backends.frameworks.torchvision import get_box_loss_kind


def create_replacements(model: Any) -> list[Replacement]:
    """Validate `model`, and return what patches it."""
    require_methods("model", model, retinanet.RetinaNet, "compute_loss", "postprocess_detections")
    require_methods(
        "model.anchor_generator", model.anchor_generator, anchor_utils.AnchorGenerator, "forward"
    )
    require_methods("model.head", model.head, retinanet.RetinaNetHead, "compute_loss")
    for name, head_type in (
        ("classification_head", retinanet.RetinaNetClassificationHead),
        ("regression_head", retinanet.RetinaNetRegressionHead),
    ):
        require_methods(f"model.head.{name}", getattr(model.head, name), head_type, "compute_loss")
    components.require_matcher_and_coder("model", model)
    components.require_delta_coder("model.head.regression_head", model.head.regression_head)
    return components.bind_methods(
        model, compute_loss=compute_loss, postprocess_detections=postprocess_detections
    )


def compute_loss(
    model: Any, targets: list[Tensors], head_outputs: Tensors, anchors: list[torch.Tensor]
) -> Tensors:
    """Replace ``RetinaNet.compute_loss``."""
    boxes, labels = components.pad_boxes(targets), components.pad_labels(targets)
    match = components.match_anchors(model.proposal_matcher, anchors[0], boxes)
    normalizer = match.positive.sum(-1, dtype=match.quality.dtype).clamp(min=1) * len(targets)
    head = model.head.regression_head
    return {
        "classification": losses.compute_class_loss(
            head_outputs["cls_logits"], match, labels, kind="focal", normalizer=normalizer
        ),
        "bbox_regression": losses.compute_box_loss(
            head_outputs["bbox_regression"],
            match,
            boxes,
            kind=get_box_loss_kind(head),
            coder=components.get_delta_coder(head.box_coder),
            normalizer=normalizer,
        ),
    }


def postprocess_detections(
    model: Any,
    head_outputs: dict[str, list[torch.Tensor]],
    anchors: list[list[torch.Tensor]],
    image_shapes: ImageSizes,
) -> list[Tensors]:
    """Replace ``RetinaNet.postprocess_detections``. Logits rank as scores do."""
    coder = components.get_delta_coder(model.box_coder)
    levels = zip(
        head_outputs["bbox_regression"], head_outputs["cls_logits"], anchors[0], strict=True
    )
    candidates = components.join_levels(
        [
            components.select_level_candidates(coder, *x, count=model.topk_candidates)
            for x in levels
        ],
        image_shapes,
    )
    return components.suppress_batch(model, candidates._replace(scores=candidates.scores.sigmoid()))
