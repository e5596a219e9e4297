"""Average precision of detections by the COCO, VOC and DOTA protocols, upright or rotated."""

from anchorcore.metrics.evaluation import evaluate_detections
from anchorcore.metrics.evaluator import Evaluator
from anchorcore.metrics.result import EvaluationResult

__all__ = ["EvaluationResult", "Evaluator", "evaluate_detections"]
