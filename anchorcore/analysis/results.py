"""The result of `coverage`: per-object arrays and their aggregates."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anchorcore import _checks as check
from anchorcore.analysis.layout import Layout
from anchorcore.files.labels import Labels
from anchorcore_backends.arrays import Array


class Group(NamedTuple):
    """The statistics of a group of objects, such as a class. Without objects, the means are 0."""

    name: str
    objects: int
    missed: int  # have no positive anchor
    rescued: int  # have positive anchors only by rescue
    mean_positives: float
    mean_best_iou: float


class LevelUse(NamedTuple):
    """The positive anchor counts of one feature map."""

    level: int
    stride: tuple[float, float] | None  # (y, x); None for a plain array of anchors
    objects: int  # have a positive anchor here
    positives: int
    anchors: int
    unused: int  # anchors that are positive in no image


class ShapeUse(NamedTuple):
    """The positive count of one anchor shape on one level, over all cells and images."""

    level: int
    width: float
    height: float
    positives: int


class ImageTrouble(NamedTuple):
    """An image with objects that are missed or rescued."""

    image_index: int
    name: str
    objects: int
    missed: int
    rescued: int


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Coverage:
    """The positive anchors of each of a dataset's K objects, in NumPy arrays.

    Crowds are not objects, so the K rows are those of ``data.boxes[~data.crowd]``.

    Attributes:
        data: The `Labels`, resized to the network's input.
        object_index: ``(K,)``: each object's row in `data`.
        wh: ``(K, 2)``: its width and height in the network's input.
        level_positives: ``(K, levels)``: its positive anchors on each level.
        rescued: ``(K,)``: true if it has positive anchors, but none by the assigner's main rule.
        best_iou: ``(K,)``: its largest IoU with any anchor, whichever object gets it. For
            YOLO's rules, which compare only shapes, it is taken about a common center.
        anchor_positives: ``(N,)``: how often each anchor is positive.
        best_possible_recall: YOLOv5's share of objects whose shape fits some anchor's.
        anchors_above_threshold: YOLOv5's mean number of shapes that an object fits.
        fitness: YOLOv5's fitness, which ``fit_anchors(metric="ratio")`` maximizes.
        layout: The anchors.
    """

    data: Labels
    object_index: Array
    wh: Array
    level_positives: Array
    rescued: Array
    best_iou: Array
    anchor_positives: Array
    best_possible_recall: float
    anchors_above_threshold: float
    fitness: float
    layout: Layout

    def __repr__(self) -> str:
        total = self.summary()
        return f"Coverage(objects={total.objects}, missed={total.missed}, rescued={total.rescued})"

    @property
    def positives(self) -> Array:
        """``(K,)``: each object's positive anchors."""
        return self.level_positives.sum(axis=1)

    @property
    def missed(self) -> Array:
        """``(K,)``: true for objects with no positive anchor, which are never trained."""
        return self.positives == 0

    @property
    def image_index(self) -> Array:
        """``(K,)``: each object's image."""
        return self.data.image_index[self.object_index]

    def summary(self) -> Group:
        """Aggregate all objects."""
        return self._aggregate(np.zeros(len(self.wh), np.int64), ["all"])[0]

    def by_class(self) -> list[Group]:
        """Aggregate each class, in the order of ``data.class_names``."""
        return self._aggregate(self.data.labels[self.object_index], self.data.class_names)

    def by_size(self, edges: Sequence[float] = (4, 8, 16, 32, 64, 128, 256)) -> list[Group]:
        """Aggregate by the square root of the area, in input pixels. An edge starts a group.

        ``edges=(32, 96)`` gives small, medium and large objects, with COCO's limits.
        """
        limits = [check.validate_positive("edges", edge) for edge in edges]
        if not limits or limits != sorted(set(limits)):
            raise ValueError(f"edges must be one or more ascending sizes, got {edges!r:.60}")
        range_names = [f"{low:g} to {high:g}" for low, high in itertools.pairwise(limits)]
        names = [f"under {limits[0]:g}", *range_names, f"{limits[-1]:g} and up"]
        return self._aggregate(np.digitize(np.sqrt(self.wh.prod(axis=1)), limits), names)

    def by_level(self) -> list[LevelUse]:
        """Aggregate each feature map."""
        levels: list[tuple[Any, slice]] = [
            (level.stride, level.span) for level in self.layout.levels
        ]
        rows = []
        for index, (stride, span) in enumerate(levels or [(None, slice(None))]):
            per_object, per_anchor = self.level_positives[:, index], self.anchor_positives[span]
            unused_count = np.count_nonzero(per_anchor == 0)
            counts = np.count_nonzero(per_object), per_object.sum(), len(per_anchor), unused_count
            rows.append(LevelUse(index, stride, *map(int, counts)))
        return rows

    def by_shape(self) -> list[ShapeUse]:
        """Aggregate each anchor shape of each level. One without positives is never trained."""
        layout = self.layout
        counts = np.bincount(layout.shape_of, self.anchor_positives, len(layout.wh)).astype(
            np.int64
        )
        columns = (x.tolist() for x in (layout.level_of, *layout.wh.T, counts))
        return list(map(ShapeUse, *columns))

    def worst_images(self, count: int = 10) -> list[ImageTrouble]:
        """List the images with the most missed objects, then the most rescued, then the first."""
        objects, missed, rescued = (
            np.bincount(self.image_index[mask], minlength=self.data.num_images)
            for mask in (slice(None), self.missed, self.rescued)
        )
        order = np.lexsort((-rescued, -missed))[: check.validate_count("count", count)]
        names = self.data.image_names
        return [
            ImageTrouble(i, names[i], int(objects[i]), int(missed[i]), int(rescued[i]))
            for i in order.tolist()
            if missed[i] or rescued[i]
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return all statistics and tables as plain values, ready for JSON."""
        tables: dict[str, Sequence[Any]] = {
            "by_class": self.by_class(),
            "by_size": self.by_size(),
            "by_level": self.by_level(),
            "by_shape": self.by_shape(),
            "worst_images": self.worst_images(),
        }
        return {
            **{key: value for key, value in self.summary()._asdict().items() if key != "name"},
            "best_possible_recall": self.best_possible_recall,
            "anchors_above_threshold": self.anchors_above_threshold,
            "fitness": self.fitness,
            **{key: [row._asdict() for row in rows] for key, rows in tables.items()},
        }

    def _aggregate(self, group_index: Array, names: Sequence[str]) -> list[Group]:
        columns = None, self.missed, self.rescued, self.positives, self.best_iou
        sums = (np.bincount(group_index, column, len(names)).tolist() for column in columns)
        return [
            Group(
                name, count, int(missed), int(rescued), *(x / (count or math.inf) for x in totals)
            )
            for name, count, missed, rescued, *totals in zip(names, *sums, strict=True)
        ]
