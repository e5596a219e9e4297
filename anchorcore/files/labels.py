"""A dataset's objects and images, as flat arrays."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from anchorcore import _checks as check
from anchorcore.anchors.grid import get_host_dtype
from anchorcore.files.errors import InputError
from anchorcore.files.quads import compute_quad_areas
from anchorcore.files.resizing import RESIZE_TRANSFORMS
from anchorcore.files.text import MAX_CLASSES
from anchorcore.letterbox import Letterbox
from anchorcore.rotated import from_corners
from anchorcore_backends.arrays import (
    Array,
    as_floats,
    copy_constant,
    get_index_dtype,
    get_namespace,
    to_numpy,
)

type Resize = Literal["letterbox", "stretch", "shortest_edge"]
type Size = int | Sequence[int]


class Batch(NamedTuple):
    """The objects of B images, padded to the largest object count, as the assigners take them."""

    boxes: Array  # (B, G, 4), or (B, G, 5) if rotated; padding is zeros
    labels: Array  # (B, G); padding is -1
    valid: Array  # (B, G)
    ignore: Array  # (B, R, 4) or (B, R, 5): crowd regions; padding is zeros
    image_index: Array  # (B,): each image's index in the dataset
    object_index: Array  # (B, G): each object's row in the dataset; padding is -1


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Labels:
    """The N objects and M images of a dataset, in NumPy arrays.

    `read_labels` makes one from files. To make one from arrays, give the first four attributes;
    the others have defaults. Images with no objects count like any other.

    Attributes:
        boxes: ``(N, 4)`` float32 corners in pixels, as written: neither clipped nor repaired.
        labels: ``(N,)``: each object's index in `class_names`.
        image_index: ``(N,)``: each object's image. From files, it ascends.
        image_sizes: ``(M, 2)`` integers, ``(height, width)``; zeros where the size is unknown.
        image_names: M names.
        image_paths: For each image, the path of its file if that was found, or None.
        image_ids: M integers or strings: the ids of a COCO file, the file stems for other formats,
            and by default the indices.
        class_names: C names.
        category_ids: ``(C,)``: each class's number in the files.
        crowd: ``(N,)``: true for a region that holds many objects.
        difficult: ``(N,)``: the flag of VOC and DOTA.
        areas: ``(N,)`` float64: the ``area`` of a COCO annotation, else that of the quad or box.
        scores: ``(N,)`` confidences, NaN for an object without one; None if none has one.
        quads: ``(N, 4, 2)`` corners of oriented objects, which `boxes` enclose; or None.
        skipped: The number of skipped items, by reason.
        notes: One message for each kind of skipped or suspicious item.
        splits: The names of the splits that were read, if the dataset defines any.
        sources: Every file that was read, and the image files that were found.

    Examples:
        >>> data = ac.Labels(
        ...     boxes=[[0, 0, 100, 50]], labels=[0], image_index=[0], image_sizes=[[240, 320]]
        ... )
        >>> data
        Labels(images=1, objects=1, classes=1)
        >>> data.box_wh(input_size=640)
        array([[200., 100.]], dtype=float32)
    """

    boxes: Array
    labels: Array
    image_index: Array
    image_sizes: Array
    image_names: Sequence[str] = ()
    image_paths: Sequence[Path | None] = ()
    image_ids: Sequence[int | str] = ()
    class_names: Sequence[str] = ()
    category_ids: Array = None
    crowd: Array = None
    difficult: Array = None
    areas: Array = None
    scores: Array | None = None
    quads: Array | None = None
    skipped: Mapping[str, int] = dataclasses.field(default_factory=dict)
    notes: Sequence[str] = ()
    splits: Sequence[str] = ()
    sources: Sequence[Path] = ()
    # The values before rounding to float32: see `exact_boxes` and `exact_scores`.
    _exact_boxes: Array | None = None
    _exact_scores: Array | None = None

    def __post_init__(self) -> None:
        set_field = functools.partial(object.__setattr__, self)
        corners, scores = (
            check.validate_unbatched_rows("boxes", to_numpy(*as_floats(boxes=self.boxes))),
            self.scores,
        )
        set_field("boxes", corners.astype(np.float32, copy=False))
        set_field(
            "image_sizes",
            check.validate_unbatched_rows("image_sizes", _to_int64("image_sizes", self), 2),
        )
        set_field("labels", _to_int64("labels", self))
        set_field("image_index", _to_int64("image_index", self))
        for name, (dtype, *trailing_shape) in _OBJECT_COLUMNS.items():
            shape, value = (len(self.boxes), *trailing_shape), getattr(self, name)
            if value is not None:
                set_field(name, column := np.asarray(value, dtype))
                check.validate_shape(name, column, shape, "one per box")
            elif dtype is np.bool_:
                set_field(name, np.zeros(shape, dtype))
        if self._exact_boxes is None or len(self._exact_boxes) != len(corners):
            set_field("_exact_boxes", _to_xywh(corners) if corners.dtype == np.float64 else None)
        if scores is None or self._exact_scores is None or len(self._exact_scores) != len(scores):
            set_field("_exact_scores", None if scores is None else np.asarray(scores, np.float64))
        if self.areas is None:
            set_field("areas", self._compute_areas())

        image_count, max_label = self.num_images, int(self.labels.max(initial=-1))
        class_count = len(self.class_names) or min(max_label + 1, MAX_CLASSES)
        set_field("class_names", tuple(map(str, list(self.class_names) or range(class_count))))
        set_field("image_names", tuple(map(str, list(self.image_names) or range(image_count))))
        set_field("image_paths", tuple(self.image_paths) or (None,) * image_count)
        image_ids = self.image_ids
        if not set(map(type, image_ids)) <= {int, str}:  # such as array elements
            image_ids = [x.item() if hasattr(x, "item") else x for x in image_ids]
        set_field("image_ids", tuple(image_ids) or tuple(range(image_count)))
        category_ids = range(class_count) if self.category_ids is None else self.category_ids
        set_field("category_ids", np.asarray(category_ids, np.int64))
        lengths = dict.fromkeys(["image_names", "image_paths", "image_ids"], image_count)
        for name, expected in {**lengths, "category_ids": class_count}.items():
            if (length := len(getattr(self, name))) != expected:
                raise ValueError(f"{name} must have length {expected}, got {length}")
        _check_range("labels", self.labels, class_count)
        _check_range("image_index", self.image_index, image_count)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self.__post_init__()  # computes the defaults of fields that the pickle lacks

    def __repr__(self) -> str:
        counts = f"images={self.num_images}, objects={len(self.boxes)}"
        skipped = f", skipped={dict(self.skipped)}" if self.skipped else ""
        return f"Labels({counts}, classes={len(self.class_names)}{skipped})"

    @property
    def num_images(self) -> int:
        """M, which counts images without objects too."""
        return len(self.image_sizes)

    @property
    def exact_boxes(self) -> Array:
        """``(N, 4)`` float64 ``x, y, width, height``, before `boxes` were rounded to float32.

        For a COCO file these are its ``bbox`` values. Edits to `boxes` take precedence.
        """
        if (exact := self._exact_boxes) is None:
            return _to_xywh(self.boxes)
        is_equal = to_corners(exact).astype(np.float32) == self.boxes
        if is_equal.all():
            return exact
        return np.where(is_equal.all(axis=1, keepdims=True), exact, _to_xywh(self.boxes))

    @property
    def exact_scores(self) -> Array | None:
        """``(N,)`` float64 `scores` before rounding to float32. Edits to them take precedence."""
        if (exact := self._exact_scores) is None:
            return None
        return np.where(exact.astype(np.float32) == self.scores, exact, self.scores)

    def has_same_numbering(self, other: "Labels") -> bool:
        """Return whether an image index and a class index mean the same here and in `other`.

        Ids and names that were left at their defaults in `Labels(...)` match any.
        """
        class_count = min(len(self.class_names), len(other.class_names))
        keys = [data._get_numbering(class_count) for data in (self, other)]
        return self.num_images == other.num_images and all(
            first is None or second is None or first == second
            for first, second in zip(*keys, strict=True)
        )

    @functools.cached_property
    def rotated_boxes(self) -> Array:
        """``(N, 5)``: the smallest rotated box around each of the `quads`, which must exist."""
        if self.quads is None:
            raise InputError("these labels are not oriented: not every object has four corners")
        return from_corners(self.quads)

    def select(self, images: Sequence[int] | Array) -> Self:
        """Return some `images` with their objects, as for a training or a held-out set.

        Images are renumbered in the order indices, and keep their ids. Classes keep their indices,
        and `skipped`, `notes` and `sources` still describe the whole dataset.

        Args:
            images: Indices, which may repeat, or an ``(M,)`` mask.

        Examples:
            >>> boxes, sizes = [[0, 0, 4, 4], [2, 2, 8, 8]], [[9, 9]] * 3
            >>> data = ac.Labels(boxes=boxes, labels=[0, 1], image_index=[0, 2], image_sizes=sizes)
            >>> part = data.select([2, 1])
            >>> part.image_names, part.labels, part.image_index
            (('2', '1'), array([1]), array([0]))
        """
        images = self._validate_indices(images)
        order, starts = self._group_by_image(np.arange(len(self.boxes)))
        counts = np.diff(starts)[images]
        shifts = starts[images] - (counts.cumsum() - counts)
        rows = order[np.arange(counts.sum()) + np.repeat(shifts, counts)]
        columns = {name: getattr(self, name) for name in ("boxes", *_OBJECT_COLUMNS)}
        columns |= {"_exact_boxes": self._exact_boxes, "_exact_scores": self._exact_scores}
        selected = {name: column[rows] for name, column in columns.items() if column is not None}
        selected["image_index"] = np.repeat(np.arange(len(images)), counts)
        return dataclasses.replace(
            self,
            image_sizes=self.image_sizes[images],
            image_names=[self.image_names[i] for i in images],
            image_paths=[self.image_paths[i] for i in images],
            image_ids=[self.image_ids[i] for i in images],
            **selected,
        )

    def resized(self, input_size: Size, *, resize: Resize = "letterbox") -> Self:
        """Move every image's objects into a network input of ``(height, width)``, or a square.

        ``"letterbox"`` keeps an image's shape and centers it, as `Letterbox` does. ``"stretch"``
        fills the input. ``"shortest_edge"`` scales an image until its shorter or its longer side
        reaches that of `input_size`, without padding: ``(800, 1333)`` is torchvision's default.

        Raises:
            InputError: An image that has objects has no known size.
        """
        compute_transform = check.get_option("resize", resize, RESIZE_TRANSFORMS)
        height, width = Letterbox(image_size=1, input_size=input_size).input_size  # validates it
        known = (self.image_sizes > 0).all(axis=1)
        if len(unknown := np.unique(self.image_index[~known[self.image_index]])):
            raise InputError(
                f"the size of {len(unknown):,} of {self.num_images:,} images is unknown, first "
                f"'{self.image_names[unknown[0]]}': pass the image directory as images=, or "
                "their (height, width) as image_sizes=",
                "image_sizes",
            )
        transform = compute_transform(np.where(known[:, None], self.image_sizes, 1), height, width)
        scale, shift = (x[self.image_index, None] for x in (transform.scale, transform.shift))
        return dataclasses.replace(
            self,
            boxes=(self.boxes.reshape(-1, 2, 2) * scale + shift).astype(np.float32).reshape(-1, 4),
            quads=None if self.quads is None else self.quads * scale + shift,
            areas=self.areas * scale[:, 0, 0] * scale[:, 0, -1],
            _exact_boxes=None,
            image_sizes=np.broadcast_to(transform.size, self.image_sizes.shape).copy(),
        )

    def box_wh(self, input_size: Size | None = 640, *, resize: Resize = "letterbox") -> Array:
        """Return the ``(K, 2)`` widths and heights of the objects as the network sees them.

        Crowds are excluded, so the rows are those of ``boxes[~crowd]``. An inverted side is 0.
        An `input_size` of None keeps the original pixel coordinates.
        """
        data = self if input_size is None else self.resized(input_size, resize=resize)
        boxes = data.boxes[~data.crowd]
        return np.maximum(boxes[:, 2:] - boxes[:, :2], 0)

    def batch(
        self, images: Sequence[int] | Array, *, rotated: bool = False, like: Array | None = None
    ) -> Batch:
        """Pad the objects of some `images`, given as in `select`, into a `Batch`.

        Crowds go into ``ignore``. Arrays are NumPy unless `like` picks another library and
        device; boxes are float32 unless it is float64. With `rotated`, they are `rotated_boxes`.
        """
        images = self._validate_indices(images)
        objects, crowds = (_pad_rows(*groups, images) for groups in self._row_groups)
        rows = self.rotated_boxes if rotated else self.boxes
        boxes, ignore = _take_with_fill(rows, objects, 0), _take_with_fill(rows, crowds, 0)
        batch = Batch(
            boxes, _take_with_fill(self.labels, objects, -1), objects >= 0, ignore, images, objects
        )
        if like is None:
            return batch
        float_name = get_host_dtype(like).__name__
        xp = get_namespace(like)
        dtypes = {"f": getattr(xp, float_name), "i": get_index_dtype(like), "b": xp.bool}
        return Batch(*(copy_constant(x, like, dtypes[x.dtype.kind]) for x in batch))

    def batches(
        self,
        batch_size: int,
        *,
        input_size: Size | None = None,
        resize: Resize = "letterbox",
        rotated: bool = False,
        like: Array | None = None,
    ) -> Iterator[Batch]:
        """Iterate over all images in padded batches, `resized` if `input_size` is indices."""
        step = check.validate_count("batch_size", batch_size, 1)
        data = self if input_size is None else self.resized(input_size, resize=resize)
        images = np.arange(self.num_images)
        parts = (images[i : i + step] for i in range(0, len(images), step))
        return (data.batch(part, rotated=rotated, like=like) for part in parts)

    def _compute_areas(self) -> Array:
        if self.quads is not None:
            return compute_quad_areas(self.quads)
        _, _, widths, heights = self.exact_boxes.T
        with np.errstate(invalid="ignore"):
            return np.maximum(widths, 0) * np.maximum(heights, 0)

    def _get_numbering(self, class_count: int) -> list[list[Any] | None]:
        """Return the image ids and the class names, each None if it is a default."""
        image_ids, class_names = list(self.image_ids), list(self.class_names[:class_count])
        has_default_ids = not self.sources and image_ids == list(range(self.num_images))
        has_default_names = class_names == list(map(str, range(class_count)))
        return [None if has_default_ids else image_ids, None if has_default_names else class_names]

    def _validate_indices(self, images: Sequence[int] | Array) -> Array:
        indices = np.asarray(images)
        if indices.dtype == bool:
            check.validate_shape("images", indices, (self.num_images,), "one per image")
            return np.flatnonzero(indices)
        if indices.size and indices.dtype.kind not in "iu":
            raise TypeError(f"images must be indices or a mask, got {images!r:.60}")
        if indices.ndim != 1:
            raise ValueError(f"images must be a list of indices, got shape {indices.shape}")
        _check_range("images", indices, self.num_images)
        return indices.astype(np.int64)

    def _group_by_image(self, rows: Array) -> tuple[Array, Array]:
        """Return `rows` sorted by image, and the M + 1 offsets that delimit the images."""
        rows = rows[np.argsort(self.image_index[rows], kind="stable")]
        return rows, np.searchsorted(self.image_index[rows], np.arange(self.num_images + 1))

    @functools.cached_property
    def _row_groups(self) -> list[tuple[Array, Array]]:
        return [self._group_by_image(np.flatnonzero(mask)) for mask in (~self.crowd, self.crowd)]


# The dtype and trailing shape of each array that has a row per box. The floats may be None.
_OBJECT_COLUMNS: dict[str, tuple[type, *tuple[int, ...]]] = {
    "labels": (np.int64,),
    "image_index": (np.int64,),
    "crowd": (np.bool_,),
    "difficult": (np.bool_,),
    "areas": (np.float64,),
    "scores": (np.float32,),
    "quads": (np.float32, 4, 2),
}


def to_corners(xywh: Array) -> Array:
    """Convert ``(N, 4)`` COCO boxes to corners, in their own precision."""
    corners = xywh.copy()
    for axis in range(2):  # by column, which is several times faster than on (N, 2) slices
        corners[:, 2 + axis] += xywh[:, axis]
    return corners


@np.errstate(invalid="ignore")
def _to_xywh(corners: Array) -> Array:
    xywh = corners.astype(np.float64)
    for axis in range(2):
        xywh[:, 2 + axis] -= xywh[:, axis]
    return xywh


def _to_int64(name: str, data: Labels) -> Array:
    values = np.asarray(getattr(data, name))
    if values.dtype.kind == "f" and len(fractional := values[values != np.trunc(values)]):
        raise ValueError(f"{name} must hold integers, got {fractional[0]}")
    return values.astype(np.int64, copy=False)


def _check_range(name: str, index: Array, length: int) -> None:
    if len(outside := index[(index < 0) | (index >= length)]):
        raise ValueError(f"{name} must be from 0 to {length - 1}, got {outside[0]}")


def _pad_rows(rows: Array, starts: Array, images: Array) -> Array:
    if not len(rows):  # most datasets have no crowds
        return np.empty((len(images), 0), np.int64)
    first, ends = starts[images, None], starts[images + 1, None]
    positions = first + np.arange((ends - first).max(initial=0))
    return _take_with_fill(rows, np.where(positions < ends, positions, -1), -1)


def _take_with_fill(values: Array, index: Array, fill: int) -> Array:
    result = values[index]
    result[index < 0] = fill
    return result
