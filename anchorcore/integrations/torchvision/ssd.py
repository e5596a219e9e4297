"""SSD and SSDlite: smooth L1, and a softmax loss over the positives and the hardest negatives."""

from typing import Any

import torch
from torchvision.models.detection import anchor_utils, ssd

from anchorcore import assign, losses
from anchorcore.boxes import clip
from anchorcore.integrations._patching import Replacement
from anchorcore.integrations.torchvision import components
from anchorcore.integrations.torchvision.components import ImageSizes, Tensors, require_methods


def create_replacements(model: Any) -> list[Replacement]:
    """Validate `model`, and return what patches it."""
    require_methods("model", model, ssd.SSD, "forward", "compute_loss", "postprocess_detections")
    require_methods(
        "model.anchor_generator",
        model.anchor_generator,
        anchor_utils.DefaultBoxGenerator,
        "forward",
    )
    components.require_matcher_and_coder("model", model)
    _get_negative_ratio(model)
    return components.bind_methods(
        model, forward=run_forward, postprocess_detections=postprocess_detections
    )


def run_forward(
    model: Any, images: list[torch.Tensor], targets: list[Tensors] | None = None
) -> Any:
    """Replace ``SSD.forward`` in training, since the matching is inline there."""
    if not model.training or targets is None:
        return ssd.SSD.forward(model, images, targets)
    image_list, resized_targets = model.transform(images, targets)
    boxes, labels = components.pad_boxes(resized_targets), components.pad_labels(resized_targets)
    if (is_empty := (boxes[..., 2:] <= boxes[..., :2]).any(-1)).any():
        image, index = is_empty.nonzero()[0].tolist()
        raise ValueError(
            f"targets[{image}]['boxes'] must have positive height and width, "
            f"got {targets[image]['boxes'][index].tolist()}"
        )
    features = model.backbone(image_list.tensors)
    features = [features] if isinstance(features, torch.Tensor) else list(features.values())
    anchors = model.anchor_generator(image_list, features)[0]
    return compute_loss(model, model.head(features), anchors, boxes, labels)


def compute_loss(
    model: Any,
    head_outputs: Tensors,
    anchors: torch.Tensor,
    boxes: torch.Tensor,
    labels: torch.Tensor,
) -> Tensors:
    """Match padded objects, and return both terms over the batch's positives."""
    match = components.match_anchors(model.proposal_matcher, anchors, boxes)
    normalizer = match.positive.sum(dtype=match.quality.dtype)
    class_losses = losses.compute_class_loss(
        head_outputs["cls_logits"],
        match,
        labels,
        kind="softmax",
        background=0,
        normalizer=normalizer,
        reduction="anchor",
    )
    mined = assign.hard_negatives(match, class_losses, ratio=_get_negative_ratio(model))
    return {
        "bbox_regression": losses.compute_box_loss(
            head_outputs["bbox_regression"],
            match,
            boxes,
            kind="smooth_l1",
            coder=components.get_delta_coder(model.box_coder),
            normalizer=normalizer,
        ),
        "classification": (class_losses * ~mined.ignored).sum(),  # a product keeps NaN visible
    }


def postprocess_detections(
    model: Any, head_outputs: Tensors, image_anchors: list[torch.Tensor], image_shapes: ImageSizes
) -> list[Tensors]:
    """Replace ``SSD.postprocess_detections``: the best anchors of each class, then NMS."""
    coder = components.get_delta_coder(model.box_coder)
    boxes = coder.decode(head_outputs["bbox_regression"], anchors=image_anchors[0])
    scores = head_outputs["cls_logits"].softmax(-1)[..., 1:].mT
    best_scores, best_index = scores.topk(min(model.topk_candidates, scores.shape[-1]))
    best_boxes = clip(boxes, image_shapes)[:, None].take_along_dim(best_index[..., None], 2)
    labels = torch.arange(1, scores.shape[1] + 1, device=scores.device)[:, None]
    candidates = components.Candidates(best_boxes, best_scores, labels.expand_as(best_index))
    return components.suppress_batch(model, candidates)


def _get_negative_ratio(model: Any) -> float:
    """Return the negatives per positive. torchvision rounds their number up, and we round down."""
    if (ratio := float(model.neg_to_pos_ratio)) % 1:
        raise ValueError(
            "model.neg_to_pos_ratio must be a whole number, as positive_fraction=0.25 gives, "
            f"got {ratio}"
        )
    return ratio
