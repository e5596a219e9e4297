"""The private parts of torchvision's detection models. This module imports torchvision."""

from typing import Any

from torchvision.models.detection._utils import BoxCoder, BoxLinearCoder, Matcher, SSDMatcher

__all__ = ["BoxCoder", "BoxLinearCoder", "Matcher", "SSDMatcher", "get_box_loss_kind"]


def get_box_loss_kind(regression_head: Any) -> Any:
    """Return the name of a RetinaNet head's box loss: ``"l1"`` in v1 and ``"giou"`` in v2."""
    return regression_head._loss_type
