"""Faster R-CNN: the region proposal network and the RoI heads.

Both keep the model's own sampler, so that a seed selects the same samples with and without a patch.
"""

import dataclasses
from typing import Any

import torch
from torchvision.models.detection import anchor_utils, roi_heads, rpn
from torchvision.ops import box_iou

from anchorcore import assign, losses
from anchorcore.boxes import clip
from anchorcore.integrations._patching import Replacement
from anchorcore.integrations.torchvision import components
from anchorcore.integrations.torchvision.components import (
    Candidates,
    ImageSizes,
    Tensors,
    require_methods,
)

_SMOOTH_L1_BETA = 1 / 9
#: Detections with a side below this many pixels are dropped.
_MIN_DETECTION_SIDE = 1e-2

_RPN_METHODS = "forward", "assign_targets_to_anchors", "filter_proposals", "compute_loss"
_ROI_METHODS = (
    *("forward", "assign_targets_to_proposals", "add_gt_proposals", "subsample"),
    *("select_training_samples", "postprocess_detections"),
)


def create_replacements(model: Any) -> list[Replacement]:
    """Validate `model`, and return what patches it."""
    require_methods("model.rpn", model.rpn, rpn.RegionProposalNetwork, *_RPN_METHODS)
    require_methods("model.roi_heads", model.roi_heads, roi_heads.RoIHeads, *_ROI_METHODS)
    generator = model.rpn.anchor_generator
    require_methods(
        "model.rpn.anchor_generator", generator, anchor_utils.AnchorGenerator, "forward"
    )
    if model.roi_heads.has_mask() or model.roi_heads.has_keypoint():
        raise TypeError(
            "model must be a RetinaNet, FCOS, SSD or FasterRCNN without mask and keypoint heads, "
            f"got {type(model).__name__}"
        )
    for path, stage in (("model.rpn", model.rpn), ("model.roi_heads", model.roi_heads)):
        components.require_matcher_and_coder(path, stage)
        if stage.box_similarity is not box_iou:
            raise TypeError(f"{path}.box_similarity must be box_iou, got {stage.box_similarity!r}")
    return [
        *components.bind_methods(model.rpn, forward=run_proposal_network),
        *components.bind_methods(model.roi_heads, forward=run_roi_heads),
    ]


def run_proposal_network(
    network: Any, images: Any, features: Tensors, targets: list[Tensors] | None = None
) -> tuple[list[torch.Tensor], Tensors]:
    """Replace ``RegionProposalNetwork.forward``."""
    feature_maps = list(features.values())
    level_logits, level_deltas = network.head(feature_maps)
    anchors = network.anchor_generator(images, feature_maps)[0]
    logits, deltas = (
        x.unflatten(0, (-1, len(anchors)))
        for x in rpn.concat_box_prediction_layers(level_logits, level_deltas)
    )
    level_sizes = [x.shape[1:].numel() for x in level_logits]
    proposals = _select_proposals(
        network, deltas.detach(), logits.detach(), anchors, level_sizes, images.image_sizes
    )
    if not network.training:
        return proposals, {}
    if targets is None:
        raise ValueError("targets must be given in training mode, got None")
    boxes = components.pad_boxes(targets)
    match = components.match_anchors(network.proposal_matcher, anchors, boxes)
    is_sampled = _sample_anchors(network.fg_bg_sampler, match)
    match = dataclasses.replace(match, index=match.index.where(is_sampled, -1), ignored=~is_sampled)
    normalizer = is_sampled.sum(dtype=match.quality.dtype)
    labels = match.index.new_zeros(boxes.shape[:-1])
    return proposals, {
        "loss_objectness": losses.compute_class_loss(
            logits, match, labels, kind="bce", normalizer=normalizer
        ),
        "loss_rpn_box_reg": _compute_regression_loss(network, deltas, match, boxes, normalizer),
    }


def run_roi_heads(
    heads: Any,
    features: Tensors,
    proposals: list[torch.Tensor],
    image_shapes: ImageSizes,
    targets: list[Tensors] | None = None,
) -> tuple[list[Tensors], Tensors]:
    """Replace ``RoIHeads.forward``."""

    def predict_boxes(regions: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor]:
        pooled = heads.box_roi_pool(features, regions, image_shapes)
        logits, deltas = heads.box_predictor(heads.box_head(pooled))
        return logits, deltas.unflatten(-1, (-1, 4))

    if not heads.training:
        return _detect_objects(heads, *predict_boxes(proposals), proposals, image_shapes), {}
    heads.check_targets(targets)
    assert targets is not None
    boxes, labels = components.pad_boxes(targets), components.pad_labels(targets).flatten()
    match, counts = _sample_proposals(heads, proposals, targets, boxes)
    logits, class_deltas = predict_boxes(list(match.anchors.split(counts)))
    class_loss = losses.compute_class_loss(
        logits, match, labels, kind="softmax", background=0, normalizer=len(logits)
    )
    region_labels = torch.cat([labels, labels.new_zeros(1)])[match.index]  # -1 is the background
    deltas = class_deltas[torch.arange(len(logits), device=logits.device), region_labels]
    box_loss = _compute_regression_loss(heads, deltas, match, boxes.flatten(0, 1), len(logits))
    return [], {"loss_classifier": class_loss, "loss_box_reg": box_loss}


def _compute_regression_loss(
    stage: Any, deltas: torch.Tensor, match: assign.Match, boxes: torch.Tensor, normalizer: Any
) -> Any:
    return losses.compute_box_loss(
        deltas,
        match,
        boxes,
        kind="smooth_l1",
        beta=_SMOOTH_L1_BETA,
        coder=components.get_delta_coder(stage.box_coder),
        normalizer=normalizer,
    )


def _sample_anchors(sampler: Any, match: assign.Match) -> torch.Tensor:
    """Return the ``(B, N)`` mask of a sampler, which takes 1, 0 and -1 for ignored anchors."""
    positives, negatives = sampler(list(match.positive.long() - match.ignored.long()))
    return (torch.stack(positives) | torch.stack(negatives)).bool()


def _sample_proposals(
    heads: Any, proposals: list[torch.Tensor], targets: list[Tensors], boxes: torch.Tensor
) -> tuple[assign.Match, list[int]]:
    """Return the match of all samples with the ``B * G`` objects, and each image's sample count."""
    regions = [
        torch.cat([image_proposals, target["boxes"].to(image_proposals.dtype)])
        for image_proposals, target in zip(proposals, targets, strict=True)
    ]
    match = components.match_anchors(heads.proposal_matcher, regions, boxes)
    is_sampled = _sample_anchors(heads.fg_bg_sampler, match)
    sampled = image_index, _ = is_sampled.nonzero(as_tuple=True)
    index = match.index[sampled]
    flat_match = assign.Match(
        index=torch.where(index >= 0, index + image_index * match.num_objects, -1),
        ignored=match.ignored[sampled],
        quality=match.quality[sampled],
        anchors=match.anchors[sampled].to(proposals[0].dtype),
        num_objects=len(targets) * match.num_objects,
    )
    return flat_match, is_sampled.sum(-1).tolist()


def _select_proposals(
    network: Any,
    deltas: torch.Tensor,
    logits: torch.Tensor,
    anchors: torch.Tensor,
    level_sizes: list[int],
    image_sizes: ImageSizes,
) -> list[torch.Tensor]:
    """Decode the best anchors of each level, and run NMS within each level."""
    coder, levels = components.get_delta_coder(network.box_coder), []
    parts = (torch.split(x, level_sizes, -2) for x in (deltas, logits, anchors))
    for level, outputs in enumerate(zip(*parts, strict=True)):
        best = components.select_level_candidates(coder, *outputs, count=network.pre_nms_top_n())
        levels.append(best._replace(labels=best.labels.where(best.labels < 0, level)))
    boxes, best_logits, labels = components.join_levels(levels, image_sizes)
    scores = best_logits.sigmoid()
    masks = (scores >= network.score_thresh) & (labels >= 0)
    masks &= components.has_min_size(boxes, network.min_size)
    limits = network.nms_thresh, network.post_nms_top_n()
    return [
        components.suppress_image(Candidates(*image), mask, *limits)["boxes"]
        for *image, mask in zip(boxes, scores, labels, masks, strict=True)
    ]


def _detect_objects(
    heads: Any,
    logits: torch.Tensor,
    class_deltas: torch.Tensor,
    proposals: list[torch.Tensor],
    image_sizes: ImageSizes,
) -> list[Tensors]:
    """Decode a box per proposal and class, without the background, and run NMS in each image."""
    coder, counts = components.get_delta_coder(heads.box_coder), list(map(len, proposals))
    all_boxes = coder.decode(class_deltas[:, 1:], anchors=torch.cat(proposals)[:, None])
    all_scores = logits.softmax(-1)[:, 1:]
    labels = torch.arange(1, logits.shape[-1], device=logits.device)
    detections, limits = [], (heads.nms_thresh, heads.detections_per_img)
    images = zip(all_boxes.split(counts), torch.split(all_scores, counts), image_sizes, strict=True)
    for boxes, scores, image_size in images:
        candidates = Candidates(clip(boxes, image_size), scores, labels.expand_as(scores))
        mask = components.has_min_size(candidates.boxes, _MIN_DETECTION_SIDE)
        mask &= scores > heads.score_thresh
        detections.append(components.suppress_image(candidates, mask, *limits))
    return detections
