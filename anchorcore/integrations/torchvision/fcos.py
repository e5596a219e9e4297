"""FCOS: focal, GIoU and centerness losses over the batch's positives."""

import dataclasses
import itertools
from typing import Any

import torch
from torchvision.models.detection import anchor_utils, fcos

from anchorcore import assign, coders, losses
from anchorcore.anchors.grid import Anchors, Level
from anchorcore.integrations._patching import Replacement
from anchorcore.integrations.torchvision import components
from anchorcore.integrations.torchvision.components import ImageSizes, Tensors, require_methods
from anchorcore_backends import primitives
from anchorcore_backends.arrays import as_floats
from anchorcore_backends.compiler.formula import Column, Namespace
from anchorcore_backends.frameworks.torchvision import BoxLinearCoder


def create_replacements(model: Any) -> list[Replacement]:
    """Validate `model`, and return what patches it."""
    require_methods("model", model, fcos.FCOS, "compute_loss", "postprocess_detections")
    require_methods("model.head", model.head, fcos.FCOSHead, "compute_loss")
    require_methods(
        "model.anchor_generator", model.anchor_generator, anchor_utils.AnchorGenerator, "forward"
    )
    for path, owner in (("model", model), ("model.head", model.head)):
        require_methods(f"{path}.box_coder", owner.box_coder, BoxLinearCoder, "encode", "decode")
    _get_anchor_sides(model.anchor_generator)
    return components.bind_methods(
        model, compute_loss=compute_loss, postprocess_detections=postprocess_detections
    )


def compute_loss(
    model: Any,
    targets: list[Tensors],
    head_outputs: Tensors,
    anchors: list[torch.Tensor],
    num_anchors_per_level: list[int],
) -> Tensors:
    """Replace ``FCOS.compute_loss``."""
    boxes, labels = components.pad_boxes(targets), components.pad_labels(targets)
    points = _create_points(anchors[0], num_anchors_per_level, model.anchor_generator)
    match = assign.fcos(points, boxes, radius=model.center_sampling_radius, rescue=False)
    normalizer = match.positive.sum(dtype=match.quality.dtype)
    return {
        "classification": losses.compute_class_loss(
            head_outputs["cls_logits"], match, labels, kind="focal", normalizer=normalizer
        ),
        "bbox_regression": losses.compute_box_loss(
            head_outputs["bbox_regression"],
            match,
            boxes,
            kind="giou",
            coder=_get_distance_coder(model.head.box_coder),
            normalizer=normalizer,
        ),
        "bbox_ctrness": losses.compute_class_loss(
            head_outputs["bbox_ctrness"],
            dataclasses.replace(match, ignored=match.index < 0),
            torch.zeros_like(labels),
            kind="bce",
            quality=match.quality,
            normalizer=normalizer,
        ),
    }


def postprocess_detections(
    model: Any,
    head_outputs: dict[str, list[torch.Tensor]],
    anchors: list[list[torch.Tensor]],
    image_shapes: ImageSizes,
) -> list[Tensors]:
    """Replace ``FCOS.postprocess_detections``."""
    coder, levels = _get_distance_coder(model.box_coder), []
    outputs = (head_outputs[key] for key in ("bbox_regression", "cls_logits", "bbox_ctrness"))
    for codes, logits, centerness, points in zip(*outputs, anchors[0], strict=True):
        values = as_floats(logits=logits.detach(), centerness=centerness.detach())
        scores = primitives.map_rows(_compute_score, values=values)
        levels.append(
            components.select_level_candidates(
                coder, codes, scores, points, count=model.topk_candidates
            )
        )
    return components.suppress_batch(model, components.join_levels(levels, image_shapes))


def _compute_score(xp: Namespace, logit: Column, centerness: Column) -> Column:
    return xp.sqrt(xp.sigmoid(logit) * xp.sigmoid(centerness))


def _get_distance_coder(box_coder: Any) -> coders.Distance:
    return coders.Distance(unit="anchors" if box_coder.normalize_by_size else "pixels")


def _get_anchor_sides(generator: Any) -> list[int]:
    """Return each level's anchor side, which torchvision's assignment uses as the stride."""
    sides = [2 * round(sizes[0] / 2) for sizes in generator.sizes]
    is_square = all(tuple(ratios) == (1,) for ratios in generator.aspect_ratios)
    if not is_square or any(coarse != 2 * fine for fine, coarse in itertools.pairwise(sides)):
        raise ValueError(
            "model.anchor_generator must have square anchors whose size doubles at each level, got "
            f"sizes {generator.sizes} and aspect ratios {generator.aspect_ratios}"
        )
    return sides


def _create_points(boxes: torch.Tensor, counts: list[int], generator: Any) -> Anchors:
    """Describe torchvision's anchors as `Anchors`, with each level as one row of cells."""
    (boxes,), starts = as_floats(anchors=boxes), itertools.accumulate(counts, initial=0)
    levels = tuple(
        Level(start, (1, count), 1, (side, side))
        for count, side, start in zip(counts, _get_anchor_sides(generator), starts, strict=False)
    )
    low, high = boxes.chunk(2, -1)
    return Anchors(boxes, (low + high) / 2, high - low, levels)
