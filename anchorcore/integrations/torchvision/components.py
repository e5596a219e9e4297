"""The equivalents of torchvision's matchers, coders and NMS, and the checks that they apply."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from anchorcore import assign, coders, nms, select_top_k
from anchorcore.assign.inputs import pad_image_list
from anchorcore.boxes import clip
from anchorcore.integrations._patching import Replacement
from anchorcore_backends.arrays import Array
from anchorcore_backends.frameworks.torchvision import BoxCoder, Matcher, SSDMatcher

type Tensors = dict[str, torch.Tensor]
type ImageSizes = Sequence[tuple[int, int]]


class Candidates(NamedTuple):
    """Boxes before NMS, with their scores and labels: of one image, or of a batch."""

    boxes: torch.Tensor
    scores: torch.Tensor
    labels: torch.Tensor


def require_methods(path: str, component: object, base_type: type, *names: str) -> None:
    """Require that `component`, at `path` in the model, has these methods of `base_type`."""
    for name in names:
        method = getattr(component, name, None)
        is_replacement = getattr(getattr(method, "func", None), "__module__", "").startswith(
            "anchorcore."
        )
        function = getattr(type(component), name, None) if is_replacement else None
        if (function or getattr(method, "__func__", None)) is not getattr(base_type, name):
            raise TypeError(
                f"{path}.{name} must be that of torchvision's {base_type.__name__}, which "
                f"anchorcore reproduces, got another in {type(component).__name__}"
            )


def require_matcher_and_coder(path: str, component: Any) -> None:
    """Require an unmodified ``proposal_matcher`` and ``box_coder``."""
    matcher = component.proposal_matcher
    matcher_type = SSDMatcher if isinstance(matcher, SSDMatcher) else Matcher
    names = "__call__", "set_low_quality_matches_"
    require_methods(f"{path}.proposal_matcher", matcher, matcher_type, *names)
    require_delta_coder(path, component)


def require_delta_coder(path: str, component: Any) -> None:
    """Require an unmodified ``box_coder``."""
    names = "encode", "decode", "encode_single", "decode_single"
    require_methods(f"{path}.box_coder", component.box_coder, BoxCoder, *names)


def bind_methods(owner: object, **functions: Callable[..., Any]) -> list[Replacement]:
    """Return replacements of the named methods by functions that take `owner` first."""
    return [
        Replacement(owner, name, functools.partial(function, owner))
        for name, function in functions.items()
    ]


def get_delta_coder(box_coder: Any) -> coders.Delta:
    """Return the equivalent of a ``BoxCoder``."""
    return coders.Delta(weights=box_coder.weights, max_log_ratio=box_coder.bbox_xform_clip)


def pad_boxes(targets: Sequence[Tensors]) -> Array:
    """Return the ``(B, G, 4)`` boxes of a list of targets, padded with NaN."""
    return pad_image_list("boxes", [target["boxes"] for target in targets], math.nan, 4)


def pad_labels(targets: Sequence[Tensors]) -> Array:
    """Return the ``(B, G)`` labels of a list of targets, padded with -1."""
    return pad_image_list("labels", [target["labels"] for target in targets], -1)


def match_anchors(matcher: Any, anchors: Any, boxes: torch.Tensor) -> assign.Match:
    """Apply the rule of a ``Matcher`` or an ``SSDMatcher`` to a whole batch."""
    return assign.max_iou(
        anchors,
        boxes,
        positive=matcher.high_threshold,
        negative=matcher.low_threshold,
        rescue="first"
        if isinstance(matcher, SSDMatcher)
        else ("anchor" if matcher.allow_low_quality_matches else None),
    )


def select_level_candidates(
    coder: coders.Coder,
    codes: torch.Tensor,
    scores: torch.Tensor,
    anchors: torch.Tensor,
    *,
    count: int,
) -> Candidates:
    """Decode the `count` best pairs of an anchor and a class. Padding has a score of -inf."""
    best = select_top_k(codes, scores, count=min(count, scores.shape[1] * scores.shape[2]))
    boxes = coder.decode(best.boxes, anchors=anchors[best.index])
    return Candidates(boxes, best.scores.masked_fill(best.index < 0, -math.inf), best.labels)


def join_levels(levels: Sequence[Candidates], image_sizes: ImageSizes) -> Candidates:
    """Concatenate each image's candidates of all levels, and clip their boxes to the image."""
    boxes, scores, labels = (torch.cat(parts, 1) for parts in zip(*levels, strict=True))
    return Candidates(clip(boxes, image_sizes), scores, labels)


def has_min_size(boxes: torch.Tensor, min_size: float) -> torch.Tensor:
    """Tell which boxes have no side below `min_size`."""
    return (boxes[..., 2:] - boxes[..., :2] >= min_size).all(-1)


def suppress_image(
    candidates: Candidates, mask: torch.Tensor, iou_threshold: float, max_count: int
) -> Tensors:
    """Run NMS within each label, on the candidates of one image where `mask` is true."""
    index = mask.nonzero(as_tuple=True)
    boxes, scores, labels = (x[index] for x in candidates)
    kept = nms(boxes, scores, iou_threshold, labels=labels, max_output=max_count)
    return {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept]}


def suppress_batch(model: Any, candidates: Candidates) -> list[Tensors]:
    """Apply a single-stage model's score threshold, NMS and detection limit to each image."""
    masks = candidates.scores > model.score_thresh
    return [
        suppress_image(Candidates(*image), mask, model.nms_thresh, model.detections_per_img)
        for *image, mask in zip(*candidates, masks, strict=True)
    ]
