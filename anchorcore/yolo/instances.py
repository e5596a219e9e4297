"""The masks and keypoints of detections, from the channels that follow the classes."""

from typing import Any, NamedTuple

import numpy as np

from anchorcore import _checks as check
from anchorcore.anchors.levels import Size, Strides
from anchorcore.detection import Detections
from anchorcore.letterbox import Letterbox, Resize, parse_pixels
from anchorcore.yolo.heads import convert_outputs, create_head, resolve_version
from anchorcore.yolo.versions import VERSIONS, unpack_prior
from anchorcore_backends import primitives
from anchorcore_backends.arrays import Array, get_namespace
from anchorcore_backends.compiler.formula import Column, Namespace, Row
from anchorcore_backends.dispatch import can_read_values, host_composite

_KEYPOINT_VERSIONS = {name: x for name, x in VERSIONS.items() if x.keypoint_scale is not None}


def decode_keypoints(
    values: Array,
    detections: Detections,
    *,
    num_keypoints: int,
    resize: Resize | None = None,
    raw_version: str | None = None,
    input_size: Size | None = None,
    strides: Strides = (8, 16, 32),
) -> Array:
    """Return each detection's keypoints, with gradients.

    Args:
        values: ``(B, N, num_keypoints * D)``: the keypoint channels of every row, such as
            ``output.mT[..., -51:]``. D is 2 for ``x, y``, or 3 with a confidence.
        detections: What was selected from those rows. For one image's, `values` has no B axis.
        num_keypoints: 17 for COCO.
        resize: A `Letterbox` or `Stretch`, to map the keypoints to the original image.
        raw_version: Only for the logits of raw heads, from `flatten`: ``"v8"`` to ``"v12"``, or
            ``"v26"``. An exported model has decoded its keypoints already.
        input_size: With `raw_version`: the input's ``(height, width)``.
        strides: With `raw_version`.

    Returns:
        ``(B, K, num_keypoints, D)``, with zeros in the padding.

    Examples:
        >>> output = np.array([[[20, 20, 10, 10, 0.9, 18, 22, 0.7]]]).mT
        >>> detections = ac.yolo.detect(output, version="v8", num_classes=1, extra=3)
        >>> ac.yolo.decode_keypoints(output.mT[..., -3:], detections, num_keypoints=1)[0, 0]
        array([[18. , 22. ,  0.7]])
    """
    count = check.validate_count("num_keypoints", num_keypoints, 1)
    values = _validate_row_values("values", values, detections, [2 * count, 3 * count])
    if (raw_version is None) != (input_size is None):
        raise TypeError(
            "raw_version and input_size must be given together, got "
            f"raw_version={raw_version!r} and input_size={input_size!r}"
        )
    index = detections.index
    shape = *index.shape, count, values.shape[-1] // count
    keypoints = get_namespace(values).reshape(primitives.gather_rows(values, index), shape)
    if raw_version is not None and input_size is not None:
        version = check.get_option("raw_version", raw_version, _KEYPOINT_VERSIONS)
        head = create_head(*resolve_version(raw_version, None, strides), input_size)
        priors = head.get_priors(values)
        if priors.shape[0] != values.shape[-2]:
            raise ValueError(
                f"values must have {priors.shape[0]} rows for input_size={input_size} and "
                f"strides={strides}, got {values.shape[-2]}"
            )
        priors = primitives.gather_rows(priors, index)[..., None, :]
        options = [version.keypoint_scale, version.keypoint_origin]
        keypoints = primitives.map_rows(_decode_keypoint, keypoints, priors, values=options)
    if resize is not None:
        _validate_resize(resize, detections)
        keypoints = resize.to_original(keypoints)
    return primitives.map_rows(_mask_padding, keypoints, values=[index[..., None]])


def _decode_keypoint(xp: Namespace, raw: Row, prior: Row, scale: Column, origin: Column) -> Row:
    (x, y, *confidence), (center, _, stride) = raw, unpack_prior(prior)
    point = (c + (v * scale + origin) * s for v, c, s in zip((x, y), center, stride, strict=True))
    return *point, *map(xp.sigmoid, confidence)


def _mask_padding(xp: Namespace, keypoint: Row, index: Column) -> Row:
    return tuple(xp.where(index >= 0, x, 0.0) for x in keypoint)


def decode_masks(
    coefficients: Array,
    prototypes: Array,
    detections: Detections,
    *,
    input_size: Size | None = None,
    resize: Resize | None = None,
) -> Any:
    """Return each detection's mask: where its weighted sum of prototypes is positive, in its box.

    The sum is interpolated bilinearly, and only inside the box. As in ultralytics, the pixel in
    column ``x`` is inside if ``x1 <= x < x2``. This runs on the host, and waits for a GPU.

    Args:
        coefficients: ``(B, N, M)``: the mask channels of every row, such as
            ``output.mT[..., -32:]``.
        prototypes: ``(B, M, h, w)``, which cover the network's input.
        detections: What was selected from those rows, still in the input's pixels. For one image's,
            the two arrays have no B axis.
        input_size: For masks of the network's input: its ``(height, width)``.
        resize: For masks of the original image: its `Letterbox` or `Stretch`.

    Returns:
        A list with ``(count, height, width)`` booleans for each image, without padding; for one
        image's detections, that array.

    Examples:
        >>> output, prototypes = np.array([[[4, 4, 4, 2, 0.9, 1]]]).mT, np.ones((1, 1, 2, 2))
        >>> detections = ac.yolo.detect(output, version="v8", num_classes=1, extra=1)
        >>> coefficients = output.mT[..., -1:]
        >>> (masks,) = ac.yolo.decode_masks(coefficients, prototypes, detections, input_size=8)
        >>> masks.shape, ac.boxes_from_masks(masks).tolist()
        ((1, 8, 8), [[2.0, 3.0, 6.0, 5.0]])
    """
    if (input_size is None) == (resize is None):
        raise TypeError("decode_masks requires exactly one of input_size and resize")
    coefficients, prototypes = convert_outputs(coefficients=coefficients, prototypes=prototypes)
    batch_shape = tuple(_get_index(detections).shape[:-1])
    if prototypes.ndim != len(batch_shape) + 3 or tuple(prototypes.shape[:-3]) != batch_shape:
        expected = ", ".join([*map(str, batch_shape), "M, h, w"])
        raise ValueError(f"prototypes must have shape ({expected}), got {tuple(prototypes.shape)}")
    widths = [prototypes.shape[-3]]
    coefficients = _validate_row_values("coefficients", coefficients, detections, widths)
    check.validate_rows("detections.boxes", detections.boxes)
    if resize is None:
        sides = parse_pixels("input_size", input_size)
        resize = Letterbox(image_size=sides, input_size=sides)
    _validate_resize(resize, detections)
    _validate_prototype_size(prototypes.shape[-2:], resize.input_size)
    arrays = primitives.gather_rows(coefficients, detections.index), prototypes
    boxes = resize.to_original(detections.boxes)
    return _render_batch(*arrays, boxes, detections.index, resize=resize)


def _get_index(detections: Detections) -> Array:
    if not isinstance(detections, Detections):
        raise TypeError(f"detections must be Detections, got a {type(detections).__name__}")
    return detections.index


def _validate_row_values(name: str, x: Array, detections: Detections, widths: list[int]) -> Array:
    """Return `x`, which must have a row of one of `widths` for each index of `detections`."""
    index = _get_index(detections)
    x, _ = convert_outputs(**{name: x, "detections.boxes": detections.boxes})
    if x.ndim != index.ndim + 1 or x.shape[:-2] != index.shape[:-1] or x.shape[-1] not in widths:
        expected = ", ".join([*map(str, index.shape[:-1]), "N", " or ".join(map(str, widths))])
        raise ValueError(
            f"{name} must have shape ({expected}), got {tuple(x.shape)}. Of an output with the "
            f"channels first, pass output.mT[..., -{widths[-1]}:]"
        )
    if can_read_values(index) and get_namespace(index).any(index >= x.shape[-2]):
        raise ValueError(
            f"{name} must have the rows that detections.index refers to, up to "
            f"{int(get_namespace(index).max(index))}, got {x.shape[-2]} rows"
        )
    return x


def _validate_resize(resize: Resize, detections: Detections) -> None:
    if not isinstance(resize, Resize):
        raise TypeError(f"resize must be a Letterbox or a Stretch, got {resize!r:.60}")
    if not isinstance(resize.left, int) and detections.index.ndim == 1:
        raise ValueError("resize must describe one image for one image's detections, got a batch")


def _validate_prototype_size(size: tuple[int, int], input_size: tuple[int, int]) -> None:
    """Require one stride for both axes, which a `resize` for another input would not give."""
    (height, width), (input_height, input_width) = size, input_size
    if not height * width or abs(width * input_height - height * input_width) >= max(input_size):
        raise ValueError(
            f"prototypes must have shape (..., M, h, w) with the proportions of the input "
            f"{input_size}, got (h, w) = {tuple(size)}"
        )


class _Window(NamedTuple):
    """The part of one axis of the input that shows the image, in the input's pixels."""

    start: int
    length: int
    input_length: int
    image_length: int


@host_composite
def _render_batch(
    coefficients: Array, prototypes: Array, boxes: Array, index: Array, *, resize: Resize
) -> Any:
    is_batch, (input_height, input_width) = index.ndim == 2, resize.input_size
    arrays = [x if is_batch else x[None] for x in (coefficients, prototypes, boxes, index >= 0)]
    geometry = np.column_stack(
        [
            np.reshape(x, (np.size(resize.left), -1))
            for x in (resize.left, resize.top, resize.resized_wh, resize.image_size)
        ]
    )
    geometry = np.broadcast_to(geometry, (len(arrays[0]), geometry.shape[1])).tolist()
    masks = []
    for weights, planes, corners, valid, sizes in zip(*arrays, geometry, strict=True):
        left, top, resized_width, resized_height, height, width = sizes
        rows = _Window(top, resized_height, input_height, height)
        columns = _Window(left, resized_width, input_width, width)
        masks.append(_render_masks(weights[valid], planes, corners[valid], rows, columns))
    return masks if is_batch else masks[0]


def _render_masks(
    coefficients: Array, prototypes: Array, boxes: Array, rows: _Window, columns: _Window
) -> Array:
    height, width = rows.image_length, columns.image_length
    masks = np.zeros((len(boxes), height, width), np.bool_)
    row_weights, row_cells = _compute_interpolation(rows, prototypes.shape[1], prototypes.dtype)
    column_weights, column_cells = _compute_interpolation(
        columns, prototypes.shape[2], prototypes.dtype
    )
    logits = np.tensordot(coefficients, prototypes, 1)
    corners = np.ceil(np.nan_to_num(boxes)).clip(0, [width, height] * 2).astype(np.int64)
    for mask, plane, (x1, y1, x2, y2) in zip(masks, logits, corners.tolist(), strict=True):
        if x1 < x2 and y1 < y2:
            y_cells = slice(row_cells[y1], row_cells[y2 - 1] + 2)
            x_cells = slice(column_cells[x1], column_cells[x2 - 1] + 2)
            strip = plane[y_cells, x_cells] @ column_weights[x1:x2, x_cells].T
            np.greater(row_weights[y1:y2, y_cells] @ strip, 0, out=mask[y1:y2, x1:x2])
    return masks


def _compute_interpolation(window: _Window, cell_count: int, dtype: Any) -> tuple[Array, list[int]]:
    """Return the ``(image_length, cell_count)`` linear weights, and each pixel's first cell."""
    pixels = np.arange(window.image_length)
    positions = window.start + (pixels + 0.5) * (window.length / window.image_length)
    positions = (positions * (cell_count / window.input_length) - 0.5).clip(0, cell_count - 1)
    cells = positions.astype(np.int64)
    weights = np.zeros((window.image_length, cell_count + 1), dtype)
    weights[pixels, cells], weights[pixels, cells + 1] = cells + 1 - positions, positions - cells
    return weights[:, :cell_count], cells.tolist()
