"""Assigners: which object each anchor learns from."""

from anchorcore.assign.atss_assigner import atss
from anchorcore.assign.fcos_assigner import fcos
from anchorcore.assign.greedy_assigner import greedy
from anchorcore.assign.hungarian_assigner import MatchingCost, hungarian
from anchorcore.assign.linear_assignment import solve_linear_assignment
from anchorcore.assign.match import Match, Targets
from anchorcore.assign.max_iou_assigner import max_iou
from anchorcore.assign.sampling import hard_negatives, sample
from anchorcore.assign.simota_assigner import simota
from anchorcore.assign.task_aligned_assigner import task_aligned

__all__ = [
    "Match",
    "MatchingCost",
    "Targets",
    "atss",
    "fcos",
    "greedy",
    "hard_negatives",
    "hungarian",
    "max_iou",
    "sample",
    "simota",
    "solve_linear_assignment",
    "task_aligned",
]
