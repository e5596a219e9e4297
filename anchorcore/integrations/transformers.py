"""Fused matching and losses for the DETR family of transformers.

```python
from anchorcore.integrations.transformers import patch_model

patch_model(model)
```
"""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.loss.loss_utils import LOSS_MAPPING

from anchorcore.assign import MatchingCost
from anchorcore.assign.inputs import pad_image_list, validate_list_lengths
from anchorcore.integrations import _patching
from anchorcore.losses import DetrLoss, compute_detr_loss
from anchorcore_backends import primitives
from anchorcore_backends.compiler.formula import Column, Namespace, Range

__all__ = ["patch_model", "restore_model"]

type _Labels = Sequence[Mapping[str, Tensor]]
type _LossOutput = tuple[Tensor, dict[str, Tensor], list[dict[str, Tensor]] | None]

#: What transformers adds to the probabilities in the focal cost's logarithms.
_FOCAL_EPSILON = 1e-8


def patch_model[M: torch.nn.Module](model: M, *, average_counts: bool | None = None) -> M:
    """Make `model` compute its matching and loss with anchorcore, in place, and return it.

    The outputs keep their keys and values. Only this instance changes, and not its ``state_dict``.

    Args:
        model: A ``DetrForObjectDetection``, ``DeformableDetrForObjectDetection``,
            ``ConditionalDetrForObjectDetection``, ``RTDetrForObjectDetection`` or
            ``RTDetrV2ForObjectDetection`` with its own loss function.
        average_counts: Whether to divide by the mean object count of all processes, rather than by
            this one's. Every process must then compute the loss equally often. By default this is
            done when transformers does it: under accelerate, and not for RT-DETR.

    Raises:
        TypeError: The model is not one of the above.
        ValueError: It has another loss function.
        RuntimeError: The version of transformers is not supported.
    """
    _patching.validate_version(transformers, minimum=(5, 17), below=(6, 0))
    supported = {getattr(transformers, name): name for name in _LOSS_TYPES}
    name = _patching.select_by_model_type(model, supported)
    current: Any = model.loss_function
    expected = LOSS_MAPPING.get(name, LOSS_MAPPING["ForObjectDetection"])
    if not isinstance(current, _Criterion) and (
        current is not expected or not expected.__module__.startswith("transformers.")
    ):
        raise ValueError(
            f"model.loss_function must be transformers' own loss for {name}, got {current!r:.80}"
        )
    criterion = _LOSS_TYPES[name](average_counts)
    _patching.apply_patch(model, [_patching.Replacement(model, "_loss_function", criterion)])
    return model


def restore_model[M: torch.nn.Module](model: M) -> M:
    """Undo `patch_model` in place, and return `model`. A model without a patch is unchanged."""
    _patching.remove_patch(model)
    return model


class _Targets(NamedTuple):
    boxes: Tensor  # (B, G, 4)
    labels: Tensor  # (B, G), with -1 for padding
    normalizer: Tensor | float


@dataclasses.dataclass(frozen=True)
class _Criterion:
    """Called like ``model.loss_function``. It reads the configuration at each call."""

    average_counts: bool | None

    def prepare_targets(self, labels: _Labels, like: Tensor, *, average_default: bool) -> _Targets:
        boxes, classes = ([image[key] for image in labels] for key in ("boxes", "class_labels"))
        validate_list_lengths(boxes, class_labels=classes)
        count: Any = float(sum(map(len, classes)))
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        is_averaged = average_default if self.average_counts is None else self.average_counts
        if is_distributed and is_averaged:
            count = torch.full((), count / torch.distributed.get_world_size(), device=like.device)
            torch.distributed.all_reduce(count)
        padded = pad_image_list("boxes", boxes, 0, 4), pad_image_list("class_labels", classes, -1)
        return _Targets(*padded, count)


def _compute_terms(boxes: Tensor, logits: Tensor, targets: _Targets, **options: Any) -> Tensor:
    """Return the ``(L, 3)`` class, L1 and GIoU terms of ``(L, B, Q, ...)`` predictions."""
    loss: DetrLoss = compute_detr_loss(
        boxes,
        logits,
        targets.boxes,
        targets.labels,
        normalizer=targets.normalizer,
        box_format="cxcywh",
        keep_empty=True,
        **options,
    )
    return torch.stack([loss.classification, loss.l1, loss.giou], -1)


def _weigh_terms(terms: Tensor, weights: Sequence[float]) -> Tensor:
    weighted: Tensor = primitives.map_rows(_scale_row, terms, values=list(map(float, weights)))
    return weighted


def _scale_row(_: Namespace, row: Sequence[Column], *weights: Column) -> tuple[Column, ...]:
    return tuple(column * weight for column, weight in zip(row, weights, strict=True))


def _list_outputs(boxes: Tensor, logits: Tensor) -> list[dict[str, Tensor]]:
    return [{"logits": x, "pred_boxes": box} for x, box in zip(logits, boxes, strict=True)]


class _DetrCriterion(_Criterion):
    """DETR's loss. The dictionary is not weighted, and also has the cardinality errors."""

    def get_options(self, config: Any) -> dict[str, Any]:
        return {
            "class_loss": "softmax",
            "background_weight": config.eos_coefficient,
            "matching_cost": MatchingCost(
                "softmax", config.class_cost, config.bbox_cost, config.giou_cost
            ),
        }

    def find_detections(self, logits: Tensor) -> Tensor:
        return logits.argmax(-1) != logits.shape[-1] - 1

    def __call__(
        self,
        logits: Tensor,
        labels: _Labels,
        _device: torch.device,
        pred_boxes: Tensor,
        config: Any,
        outputs_class: Any = None,
        outputs_coord: Any = None,
        **_: Any,
    ) -> _LossOutput:
        accelerate = sys.modules.get("accelerate")
        is_accelerated = accelerate is not None and bool(accelerate.PartialState._shared_state)
        targets = self.prepare_targets(labels, logits, average_default=is_accelerated)
        boxes, logits, auxiliary_outputs = pred_boxes[None], logits[None], None
        if config.auxiliary_loss:
            outputs_coord, outputs_class = outputs_coord[:-1], outputs_class[:-1]
            auxiliary_outputs = _list_outputs(outputs_coord, outputs_class)
            boxes, logits = torch.cat([boxes, outputs_coord]), torch.cat([logits, outputs_class])
        options = self.get_options(config)
        if options.get("alpha", 0) < 0:  # no class balancing, which is twice the loss at alpha 0.5
            terms = _compute_terms(boxes, logits, targets, **options | {"alpha": 0.5})
            terms = _weigh_terms(terms, (2, 1, 1))
        else:
            terms = _compute_terms(boxes, logits, targets, **options)
        counts = self.find_detections(logits.detach()).sum(-1) - (targets.labels >= 0).sum(-1)
        errors = counts.abs().float().mean(-1)
        loss_dict = {}
        for layer, (layer_terms, error) in enumerate(zip(terms, errors, strict=True)):
            suffix = f"_{layer - 1}" if layer else ""
            names = "loss_ce", "loss_bbox", "loss_giou", "cardinality_error"
            for name, value in zip(names, (*layer_terms, error), strict=True):
                loss_dict[name + suffix] = value
        weights = 1, config.bbox_loss_coefficient, config.giou_loss_coefficient
        return _weigh_terms(terms, weights).sum(), loss_dict, auxiliary_outputs


class _DeformableDetrCriterion(_DetrCriterion):
    """The loss of Deformable and Conditional DETR."""

    def get_options(self, config: Any) -> dict[str, Any]:
        weights = config.class_cost, config.bbox_cost, config.giou_cost
        return {
            "class_loss": "focal",
            "alpha": config.focal_alpha,
            "matching_cost": MatchingCost("focal", *weights, focal_epsilon=_FOCAL_EPSILON),
        }

    def find_detections(self, logits: Tensor) -> Tensor:
        return logits.amax(-1).sigmoid() > 0.5


class _RTDetrCriterion(_Criterion):
    """RT-DETR's loss. The dictionary is weighted, and denoising queries precede the others."""

    def __call__(
        self,
        logits: Tensor,
        labels: _Labels,
        _device: torch.device,
        pred_boxes: Tensor,
        config: Any,
        outputs_class: Any = None,
        outputs_coord: Any = None,
        enc_topk_logits: Any = None,
        enc_topk_bboxes: Any = None,
        denoising_meta_values: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> _LossOutput:
        targets = self.prepare_targets(labels, logits, average_default=False)
        options = self.get_options(config)
        start = 0 if denoising_meta_values is None else denoising_meta_values["dn_num_split"][0]
        # Up to transformers 5.17, the last layer's denoising queries are matched like the others.
        last_start = start if _patching.get_version(transformers) >= (5, 18) else 0
        terms, suffixes, auxiliary_outputs = [], [], None
        if not config.auxiliary_loss or last_start != start:
            last = pred_boxes[None, :, last_start:], logits[None, :, last_start:]
            terms.append(_compute_terms(*last, targets, **options))
            suffixes.append("")
        if config.auxiliary_loss:
            layer_count, sizes = outputs_class.shape[1], [start, outputs_class.shape[2] - start]
            noised_boxes, boxes = outputs_coord.transpose(0, 1).split(sizes, 2)
            noised_logits, logits = outputs_class.transpose(0, 1).split(sizes, 2)
            auxiliary_outputs = _list_outputs(boxes[:-1], logits[:-1])
            auxiliary_outputs.append({"logits": enc_topk_logits, "pred_boxes": enc_topk_bboxes})
            layer_suffixes = [f"_aux_{layer}" for layer in range(layer_count)]
            if terms:
                boxes, logits = boxes[:-1], logits[:-1]
            else:
                layer_suffixes.insert(layer_count - 1, "")
            boxes = torch.cat([boxes, enc_topk_bboxes[None]])
            logits = torch.cat([logits, enc_topk_logits[None]])
            terms.append(_compute_terms(boxes, logits, targets, **options))
            suffixes += layer_suffixes
            if denoising_meta_values is not None:
                group_count = denoising_meta_values["dn_num_group"]
                options["matched_index"] = _match_noised_queries(targets, start, group_count)
                count = targets.normalizer
                count = (count.clamp(min=1) if torch.is_tensor(count) else count) * group_count
                targets = targets._replace(normalizer=count)
                terms.append(_compute_terms(noised_boxes, noised_logits, targets, **options))
                suffixes += [f"_dn_{layer}" for layer in range(layer_count)]
        weights = config.weight_loss_vfl, config.weight_loss_bbox, config.weight_loss_giou
        weighted = _weigh_terms(torch.cat(terms), weights)
        layers = sorted(zip(suffixes, weighted, strict=True), key=lambda layer: layer[0] != "")
        loss_dict = {
            name + suffix: value
            for suffix, values in layers
            for name, value in zip(("loss_vfl", "loss_bbox", "loss_giou"), values, strict=True)
        }
        return weighted.sum(), loss_dict, auxiliary_outputs

    def get_options(self, config: Any) -> dict[str, Any]:
        cost = MatchingCost(
            class_cost="focal" if config.use_focal_loss else "softmax",
            class_weight=config.matcher_class_cost,
            l1_weight=config.matcher_bbox_cost,
            giou_weight=config.matcher_giou_cost,
            focal_alpha=config.matcher_alpha,
            focal_gamma=config.matcher_gamma,
            focal_epsilon=_FOCAL_EPSILON,
        )
        return {
            "class_loss": "varifocal",
            "alpha": config.focal_loss_alpha,
            "gamma": config.focal_loss_gamma,
            "matching_cost": cost,
        }


def _match_noised_queries(targets: _Targets, query_count: int, group_count: int) -> Tensor:
    """Return each denoising query's object. A group is G positive queries, then G negative ones."""
    object_count = targets.labels.shape[-1]
    if query_count != 2 * object_count * group_count:
        raise ValueError(
            f"denoising_meta_values must describe {group_count} groups of {2 * object_count} "
            f"queries, two for each object of the fullest image, got {query_count} queries"
        )
    values = [targets.labels[:, :1], Range(query_count), object_count]
    index: Tensor = primitives.map_rows(_select_noised_object, values=values)
    return index


def _select_noised_object(
    xp: Namespace, _first_label: Column, query: Column, object_count: Column
) -> Column:
    position = query % (2 * object_count)
    return xp.where(position < object_count, position, -1)


_LOSS_TYPES: dict[str, type[_Criterion]] = {
    "DetrForObjectDetection": _DetrCriterion,
    "DeformableDetrForObjectDetection": _DeformableDetrCriterion,
    "ConditionalDetrForObjectDetection": _DeformableDetrCriterion,
    "RTDetrForObjectDetection": _RTDetrCriterion,
    "RTDetrV2ForObjectDetection": _RTDetrCriterion,
}
