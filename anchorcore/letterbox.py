"""The geometry of resizing an image to a network's input: with padding, or by stretching."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anchorcore import _checks as check
from anchorcore.boxes import ImageSize
from anchorcore.detection import Detections
from anchorcore.rotated.boxes import transform_box
from anchorcore_backends.arrays import Array, as_floats, get_cached_constant, to_numpy
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row
from anchorcore_backends.primitives import map_rows

_ROTATED_WIDTH = 5

#: Each column's axis, by the number of columns. None marks a keypoint's confidence.
_COLUMN_AXES = {2: (0, 1), 3: (0, 1, None), 4: (0, 1, 0, 1)}


class Resize:
    """What `Letterbox` and `Stretch` share: their geometry, and the maps in both directions."""

    input_size: tuple[int, int]
    resized_wh: Any
    left: Any
    top: Any
    _frame: Array  # (5,) or (6,), with a leading axis for a batch: see `_unpack_frame`

    def __repr__(self) -> str:
        fields = (f"{name}={x!r}" for name, x in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({', '.join(fields)})"

    @property
    def image_size(self) -> Any:
        """``(height, width)`` of the original, or ``(B, 2)`` for a batch."""
        sizes = _unpack_frame(tuple(self._frame.T)).image_wh[::-1]
        return _to_attribute(np.stack(sizes, axis=-1).astype(np.int64), self._frame.ndim == 2)

    def to_input[T](self, x: T, *, rotated: bool = False) -> T:
        """Map from the original image to the network's input, with gradients.

        Args:
            x: `Detections`, whose padding stays zero, or an array of points ``(..., 2)``,
                keypoints ``(..., 3)`` or corners ``(..., 4)``. For a batch, its first axis is the
                image.
            rotated: `x` is an array of rotated boxes ``(..., 5)``. `Detections` do not need it.
        """
        return self._map_coordinates(_map_to_input, x, rotated)  # type: ignore[no-any-return]

    def to_original[T](self, x: T, *, clip: bool = False, rotated: bool = False) -> T:
        """Invert `to_input`.

        Args:
            x: As in `to_input`.
            clip: Also limit corners and points to the image. Rotated boxes are not clipped.
            rotated: As in `to_input`.
        """
        formula = _map_into_original if clip else _map_to_original
        return self._map_coordinates(formula, x, rotated)  # type: ignore[no-any-return]

    def _map_coordinates(self, formula: Formula, x: Any, rotated: bool) -> Any:
        detections = x if isinstance(x, Detections) else None
        (rows,) = as_floats(x=x if detections is None else detections.boxes)
        width = int(rows.shape[-1]) if rows.ndim else None
        if rotated or (detections is not None and width == _ROTATED_WIDTH):
            rows = check.validate_rows("x with rotated=True", rows, _ROTATED_WIDTH)
        elif width == 0 and rows.ndim == 1:
            rows = check.validate_rows("x", rows)
        elif width not in _COLUMN_AXES:
            raise ValueError(
                "x must be points (..., 2), keypoints (..., 3) or corners (..., 4), got shape "
                f"{tuple(rows.shape)}. Pass x[..., :4] if scores or classes follow the corners, "
                "and rotated=True for rotated boxes (..., 5)"
            )
        frame = self._frame
        if frame.ndim == 2:
            if rows.ndim < (2 if detections is None else 3) or rows.shape[0] != len(frame):
                raise ValueError(
                    f"x must have the {len(frame)} images of image_size along its first axis, "
                    f"got shape {tuple(rows.shape)}"
                )
            frame = frame.reshape(len(frame), *[1] * (rows.ndim - 2), frame.shape[1])
        frame = get_cached_constant(frame, rows)
        if detections is None:
            return map_rows(formula, rows, frame)
        boxes = map_rows(_MASKED_FORMULAS[formula], rows, frame, values=[detections.index])
        return dataclasses.replace(detections, boxes=boxes)


class Letterbox(Resize):
    """Holds the one gain and the padding that fit an image, or each of a batch, into an input.

    It maps coordinates, not pixels: resize the image to `resized_wh` and pad it with any image
    library. For a batch, every attribute but `input_size` is a NumPy array with a row per image.

    Args:
        image_size: ``(height, width)`` of the original, or ``(B, 2)`` for a batch.
        input_size: ``(height, width)`` that the network takes, or one number for a square.
        stride: For networks that take any multiple of this, drop whole strides of padding. It must
            divide `input_size`. The images of a batch still share one size.
        scale_up: False leaves smaller images at their own size.
        center: False puts all padding to the right and below, as YOLOX does.

    Attributes:
        gain: Input pixels per original pixel.
        resized_wh: ``(width, height)`` to resize the image to, as OpenCV and Pillow take it.
        left: Columns of padding. An odd one goes to the right.
        top: Rows of padding. An odd one goes to the bottom.
        right: Columns of padding.
        bottom: Rows of padding.
        input_size: ``(height, width)`` after padding, which `stride` may have reduced.

    Examples:
        >>> letterbox = ac.Letterbox(image_size=(1127, 2000), input_size=640)
        >>> letterbox.gain, letterbox.resized_wh, letterbox.top, letterbox.bottom
        (0.32, (640, 361), 139, 140)
        >>> letterbox.to_input([200, 100, 1000, 600])
        array([ 64., 171., 320., 331.])
    """

    def __init__(
        self,
        *,
        image_size: ImageSize,
        input_size: int | Sequence[int],
        stride: int | None = None,
        scale_up: bool = True,
        center: bool = True,
    ) -> None:
        sizes, target = _parse_sizes(image_size, input_size)
        gain = np.min(target / sizes, axis=-1, initial=math.inf if scale_up else 1)
        resized = np.maximum(np.rint(sizes * gain[..., None]), 1).astype(np.int64)
        if stride is not None:
            if np.any(target % (stride := check.validate_count("stride", stride, 1))):
                raise ValueError(
                    f"input_size must be a multiple of stride={stride}, got {input_size!r:.60}"
                )
            target = (resized + -resized % stride).reshape(-1, 2).max(axis=0, initial=stride)
        before = (target - resized) // 2 * bool(center)
        after = target - resized - before

        values = gain, resized[..., ::-1], *before.T, *after.T
        self.gain, self.resized_wh, self.top, self.left, self.bottom, self.right = (
            _to_attribute(x, sizes.ndim == 2) for x in values
        )
        self.input_size = int(target[0]), int(target[1])
        self._frame = np.concatenate([gain[..., None], before, sizes], axis=-1)


class Stretch(Resize):
    """Holds the two gains that stretch an image, or each of a batch, over the whole input.

    DETR, RT-DETR and SSD are resized so. It has the methods of `Letterbox`, and its attributes with
    no padding. A rotated box is sheared, and refitted as in `rotated.transform_boxes`.

    Args:
        image_size: ``(height, width)`` of the original, or ``(B, 2)`` for a batch.
        input_size: ``(height, width)`` that the network takes, or one number for a square.

    Attributes:
        gain_xy: Input pixels per original pixel, along x and y.

    Examples:
        >>> stretch = ac.Stretch(image_size=(400, 1600), input_size=800)
        >>> stretch.gain_xy, stretch.to_original([100, 100, 200, 200])
        ((0.5, 2.0), array([200.,  50., 400., 100.]))
    """

    def __init__(self, *, image_size: ImageSize, input_size: int | Sequence[int]) -> None:
        sizes, target = _parse_sizes(image_size, input_size)
        (gain_y, gain_x), zero = (target / sizes).T, np.zeros(sizes.shape[:-1], np.int64)
        values = np.stack([gain_x, gain_y], -1), np.full_like(sizes, target[::-1]), *[zero] * 4
        self.gain_xy, self.resized_wh, self.top, self.left, self.bottom, self.right = (
            _to_attribute(x, sizes.ndim == 2) for x in values
        )
        self.input_size = int(target[0]), int(target[1])
        self._frame = np.stack([gain_y, zero, zero, *sizes.T, gain_x], axis=-1)


def _to_attribute(x: Array, is_batch: bool) -> Any:
    return x if is_batch else tuple(x.tolist()) if x.ndim else x.item()


def _parse_sizes(image_size: ImageSize, input_size: ImageSize) -> tuple[Array, Array]:
    sizes, target = parse_pixels("image_size", image_size), parse_pixels("input_size", input_size)
    check.validate_shape("input_size", target, (2,), "one for all images")
    return sizes, target


def parse_pixels(name: str, size: ImageSize) -> Array:
    """Return ``(2,)`` or ``(B, 2)`` positive integer heights and widths, in NumPy."""
    sides = to_numpy(as_floats(**{name: size})[0])
    sides = np.repeat(sides, 2) if sides.ndim == 0 else sides
    if sides.ndim > 2 or sides.shape[-1] != 2:
        raise ValueError(
            f"{name} must be (height, width), got {size!r:.60}; of an image, shape[:2]"
        )
    if not ((sides >= 1) & (sides < 2**31) & (sides == np.rint(sides))).all():
        raise ValueError(f"{name} must be whole, positive numbers of pixels, got {size!r:.60}")
    return sides.astype(np.int64)


class _Frame(NamedTuple):
    """Each field is ``(x, y)``."""

    gain: Row
    padding: Row
    image_wh: Row
    is_uniform: bool


def _unpack_frame(columns: Row) -> _Frame:
    gain_y, top, left, height, width, *gain_x = columns  # a letterbox stores one gain
    return _Frame((*(gain_x or [gain_y]), gain_y), (left, top), (width, height), not gain_x)


def _map_to_input(xp: Namespace, row: Row, columns: Row) -> Row:
    gain, padding, _, is_uniform = _unpack_frame(columns)
    if len(row) == _ROTATED_WIDTH:
        if not is_uniform:
            return transform_box(xp, row, (gain[0], 0.0, 0.0, 0.0, gain[1], 0.0))
        x, y, width, height, angle = row
        return *_map_to_input(xp, (x, y), columns), width * gain[0], height * gain[1], angle
    return tuple(
        x if axis is None else x * gain[axis] + padding[axis]
        for x, axis in zip(row, _COLUMN_AXES[len(row)], strict=True)
    )


def _map_to_original(xp: Namespace, row: Row, columns: Row) -> Row:
    gain, padding, _, is_uniform = _unpack_frame(columns)
    if len(row) == _ROTATED_WIDTH:
        if not is_uniform:
            return transform_box(xp, row, (1 / gain[0], 0.0, 0.0, 0.0, 1 / gain[1], 0.0))
        x, y, width, height, angle = row
        return *_map_to_original(xp, (x, y), columns), width / gain[0], height / gain[1], angle
    return tuple(
        x if axis is None else (x - padding[axis]) / gain[axis]
        for x, axis in zip(row, _COLUMN_AXES[len(row)], strict=True)
    )


def _map_into_original(xp: Namespace, row: Row, columns: Row) -> Row:
    row, limits = _map_to_original(xp, row, columns), _unpack_frame(columns).image_wh
    if len(row) == _ROTATED_WIDTH:  # clipping its center would make it another box
        return row
    return tuple(
        x if axis is None else xp.minimum(xp.maximum(x, 0.0), limits[axis])
        for x, axis in zip(row, _COLUMN_AXES[len(row)], strict=True)
    )


def _mask_padding(formula: Formula) -> Formula:
    def evaluate_masked(xp: Namespace, row: Row, columns: Row, index: Column) -> Row:
        return tuple(xp.where(index >= 0, x, 0.0) for x in formula(xp, row, columns))

    return evaluate_masked


_MASKED_FORMULAS: dict[Formula, Formula] = {
    formula: _mask_padding(formula)
    for formula in (_map_to_input, _map_to_original, _map_into_original)
}
