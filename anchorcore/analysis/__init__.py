"""Anchor analysis of a dataset: coverage statistics, and fitting of anchor shapes."""

from anchorcore.analysis.dataset_coverage import coverage
from anchorcore.analysis.fitting import fit_anchors
from anchorcore.analysis.pyramid import PyramidFit, fit_pyramid
from anchorcore.analysis.results import Coverage

__all__ = ["Coverage", "PyramidFit", "coverage", "fit_anchors", "fit_pyramid"]
