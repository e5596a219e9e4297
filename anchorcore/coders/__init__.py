"""Coders: from boxes to what a network predicts for each anchor, and back."""

from anchorcore.coders.base import Coder
from anchorcore.coders.delta import Delta
from anchorcore.coders.distance import DFL, BinTargets, Distance

__all__ = ["DFL", "BinTargets", "Coder", "Delta", "Distance"]
