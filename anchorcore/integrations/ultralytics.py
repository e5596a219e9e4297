"""`anchorcore.losses.compute_yolo_loss` as the training loss of ultralytics' YOLO models.

Importing this module imports ultralytics, which is licensed under the AGPL-3.0.
"""

import functools
import math
from collections.abc import Mapping
from typing import Any

import torch
import ultralytics
from ultralytics.models import yolo
from ultralytics.nn.tasks import DetectionModel, OBBModel
from ultralytics.utils.torch_utils import unwrap_model

from anchorcore import anchors, formulas, losses
from anchorcore.integrations._patching import validate_version
from anchorcore_backends import primitives
from anchorcore_backends.compiler.formula import Column, Namespace, Range, Table
from anchorcore_backends.dispatch import can_read_values

__all__ = ["DetectionTrainer", "OBBTrainer", "create_criterion"]

type Batch = Mapping[str, Any]
type LossResult = tuple[torch.Tensor, dict[str, torch.Tensor]]

#: The batch entry with the largest number of objects in an image. It saves a GPU synchronization.
OBJECT_COUNT_KEY = "max_object_count"

#: Oriented objects with a side below this many pixels are not trained on.
_MIN_ORIENTED_SIDE = 2.0
#: The weight of an end-to-end model's one-to-many loss, in the first epoch and in the last.
_INITIAL_MANY_WEIGHT, _FINAL_MANY_WEIGHT = 0.8, 0.1


def create_criterion(model: Any) -> "Criterion":
    """Return a replacement for ``model.init_criterion()``, to assign to ``model.criterion``.

    `YOLO.train` builds a new model and so discards that attribute: pass it `DetectionTrainer` or
    `OBBTrainer` instead.

    Args:
        model: A ``DetectionModel`` or ``OBBModel``: YOLOv8, YOLO11, YOLO26 or another with their
            loss. Its ``args`` and ``class_weights`` are read at each call.

    Returns:
        ``criterion(preds, batch)``, which returns the vector of terms times their gains and the
        batch size, and a dict of the detached terms for the log.
    """
    validate_version(ultralytics, minimum=(8, 4, 190), below=(8, 5))
    loss_owners = (
        base
        for base in type(model).__mro__
        if base.__module__.startswith("ultralytics.") and "init_criterion" in vars(base)
    )
    if next(loss_owners, None) not in (DetectionModel, OBBModel):
        raise TypeError(
            "model must be a DetectionModel or an OBBModel, such as YOLO('yolo11n.yaml').model, "
            f"got {type(model).__name__}. Segmentation, pose, classification and RT-DETR models "
            "are not supported"
        )
    is_end_to_end = getattr(model.model[-1], "one2one_cv2", None) is not None
    return EndToEndCriterion(model) if is_end_to_end else Criterion(model)


class Criterion:
    """The loss of a model with one head. Use `create_criterion`."""

    def __init__(self, model: Any) -> None:
        head = model.model[-1]
        self.model, self.strides = model, tuple(head.stride.tolist())
        self.is_oriented = isinstance(model, OBBModel)
        self.loss_names = ["box_loss", "cls_loss", "dfl_loss" if head.reg_max > 1 else "l1_loss"]
        self.gain_names = ["box", "cls", "dfl"]
        if self.is_oriented:
            self.loss_names.append("angle_loss")
            self.gain_names.append("angle")

    def __call__(self, preds: Any, batch: Batch) -> LossResult:
        """Return the loss vector for the backward pass, and the terms for the log."""
        outputs = preds[1] if isinstance(preds, tuple) else preds
        terms = self._compute_terms(outputs, *self._prepare_targets(outputs, batch))
        return terms * len(outputs["scores"]), self._name_terms(terms)

    def _get_argument(self, name: str) -> float:
        arguments = getattr(self.model, "args", {})
        values = arguments if isinstance(arguments, Mapping) else vars(arguments)
        if name not in values:
            raise ValueError(
                f"model.args must have {name!r}: set model.args = ultralytics.cfg.get_cfg()"
            )
        return float(values[name])

    def _name_terms(self, terms: torch.Tensor) -> dict[str, torch.Tensor]:
        return dict(zip(self.loss_names, terms.detach().unbind(), strict=True))

    def _prepare_targets(self, outputs: Batch, batch: Batch) -> tuple[Any, Any, Any]:
        """Return the points, and the padded boxes and labels, on the device of `outputs`."""
        scores = outputs["scores"]
        grids = tuple(tuple(feature.shape[2:]) for feature in outputs["feats"])
        image_size = grids[0][0] * self.strides[0], grids[0][1] * self.strides[0]
        objects = _pad_objects(batch, len(scores), image_size, 5 if self.is_oriented else 4)
        boxes, labels = (x.to(scores.device, non_blocking=scores.is_cuda) for x in objects)
        dtype = torch.promote_types(scores.dtype, torch.float32)
        return _get_points(image_size, self.strides, grids, scores.device, dtype), boxes, labels

    def _compute_terms(
        self, outputs: Batch, points: anchors.Anchors, boxes: Any, labels: Any, **options: Any
    ) -> torch.Tensor:
        """Return the vector of one head's terms, times their gains."""
        class_weights = getattr(self.model, "class_weights", None)
        loss = losses.compute_yolo_loss(
            outputs["boxes"].mT,
            outputs["scores"].mT,
            points,
            boxes,
            labels,
            angles=outputs["angle"].squeeze(1) if self.is_oriented else None,
            min_size=self.strides[:2][-1],
            class_weights=None if class_weights is None else class_weights.to(boxes.device),
            **options,
        )
        terms = torch.stack([term for term in loss if term is not None])
        gains = tuple(map(self._get_argument, self.gain_names))
        return terms * _get_gains(gains, terms.device, terms.dtype)


class EndToEndCriterion(Criterion):
    """The loss of a model with a one-to-many and a one-to-one head. Use `create_criterion`.

    Attributes:
        updates: The number of finished epochs, over which the one-to-one head gains weight.
    """

    updates = 0

    def __call__(self, preds: Any, batch: Batch) -> LossResult:
        """Return both heads' weighted loss vector, and the one-to-one head's terms for the log."""
        outputs = preds[1] if isinstance(preds, tuple) else preds
        targets = self._prepare_targets(outputs["one2many"], batch)
        many = self._compute_terms(outputs["one2many"], *targets)
        one = self._compute_terms(outputs["one2one"], *targets, top_k=7, max_positives=1)
        progress = min(self.updates / max(self._get_argument("epochs") - 1, 1), 1)
        many_weight = _INITIAL_MANY_WEIGHT + progress * (_FINAL_MANY_WEIGHT - _INITIAL_MANY_WEIGHT)
        batch_size = len(outputs["one2one"]["scores"])
        return torch.lerp(one, many, many_weight) * batch_size, self._name_terms(one)

    def update(self) -> None:
        """Count one finished epoch. The trainer calls this."""
        self.updates += 1


@functools.lru_cache(32)
@torch.inference_mode(False)  # validation may fill the cache, and training then needs gradients
def _get_points(
    image_size: tuple[float, float],
    strides: tuple[float, ...],
    grids: tuple[tuple[int, int], ...],
    device: torch.device,
    dtype: torch.dtype,
) -> anchors.Anchors:
    like = torch.empty(0, device=device, dtype=dtype)
    return anchors.points(image_size, strides, grids=grids, like=like)


@functools.lru_cache(32)
@torch.inference_mode(False)
def _get_gains(gains: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    return torch.tensor(gains, device=device, dtype=dtype)


def _find_image_offsets(image_index: torch.Tensor, image_count: int) -> torch.Tensor:
    """Return ``(B + 1,)``: where each image's objects start in a flat batch, and their total."""
    image_index = image_index.reshape(-1).contiguous()
    images = torch.arange(image_count + 1, dtype=image_index.dtype, device=image_index.device)
    offsets = torch.searchsorted(image_index, images)
    if can_read_values(image_index) and len(image_index):
        values = image_index.numpy()
        if (values[1:] < values[:-1]).any() or values[0] < 0 or values[-1] >= image_count:
            raise ValueError(
                f"batch['batch_idx'] must ascend from 0 to at most {image_count - 1}, "
                f"got {values!s:.80}"
            )
    return offsets


def _pad_objects(
    batch: Batch, image_count: int, image_size: tuple[float, float], width: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Convert a batch's flat, normalized objects to ``(B, G, width)`` in pixels and ``(B, G)``."""
    boxes = batch["bboxes"]
    if boxes.numel() and boxes.shape[-1] != width:
        raise ValueError(
            f"batch['bboxes'] must have {width} columns for this model, got {tuple(boxes.shape)}: "
            "oriented models need an OBB dataset, and others a detection dataset"
        )
    offsets = _find_image_offsets(batch["batch_idx"], image_count)
    if (object_count := batch.get(OBJECT_COUNT_KEY)) is None:
        object_count = int(offsets.diff().max())
    tables = Table(boxes.reshape(-1, width), 2, math.nan), Table(batch["cls"].reshape(-1), 1, -1)
    values = [offsets[:-1, None], offsets[1:, None], Range(max(object_count, 1)), *tables]
    objects = primitives.map_rows(_read_object, values=[*values, *map(float, image_size)])
    return objects["boxes"], objects["labels"]


def _read_object(
    xp: Namespace,
    start: Column,
    stop: Column,
    position: Column,
    boxes: Any,
    labels: Any,
    *image_size: Column,
) -> dict[str, Any]:
    index = xp.where(start + position < stop, start + position, -1)
    (x, y, width, height, *angle), (image_height, image_width) = boxes.get_row(index), image_size
    box = x * image_width, y * image_height, width * image_width, height * image_height
    label = xp.astype(labels[index], xp.int64)
    if not angle:
        return {"boxes": formulas.around(*box), "labels": label}
    is_too_small = xp.minimum(box[2], box[3]) < _MIN_ORIENTED_SIDE
    return {"boxes": (*box, *angle), "labels": xp.where(is_too_small, -1, label)}


class _FusedLossTrainer(yolo.detect.DetectionTrainer):  # type: ignore[misc]
    """Sets `criterion` on the model and on its EMA copy. Checkpoints omit that attribute."""

    def resume_training(self, ckpt: Any) -> None:
        """Resume, then install the loss. Every run calls this once, after the EMA copy is made."""
        super().resume_training(ckpt)
        for model in (unwrap_model(self.model), self.ema.ema):
            criterion = create_criterion(getattr(model, "student_model", model))
            if isinstance(criterion, EndToEndCriterion):
                criterion.updates = self.start_epoch
            model.criterion = criterion

    def preprocess_batch(self, batch: dict[str, Any]) -> Any:
        """Count the objects while the batch is on the CPU, then move it to the device."""
        offsets = _find_image_offsets(batch["batch_idx"], len(batch["img"]))
        return super().preprocess_batch(batch | {OBJECT_COUNT_KEY: int(offsets.diff().max())})


class DetectionTrainer(_FusedLossTrainer):
    """ultralytics' detection trainer with the fused loss: ``YOLO(...).train(trainer=...)``.

    Validation losses, resuming and multi-GPU training work as usual, and checkpoints load where
    anchorcore is not installed.
    """


class OBBTrainer(_FusedLossTrainer, yolo.obb.OBBTrainer):  # type: ignore[misc]
    """`DetectionTrainer` for oriented boxes."""
