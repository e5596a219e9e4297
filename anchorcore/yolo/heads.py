"""Raw heads: validating their feature maps against a version, and flattening them into rows."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, cast

import numpy as np

from anchorcore import _checks as check
from anchorcore._scores import get_dtype_name
from anchorcore.anchors.levels import Size, Strides, compute_level_grids, parse_level_strides
from anchorcore.yolo.anchor_set import AnchorSet, Grids, Steps
from anchorcore.yolo.rows import compute_priors, repeat_per_row
from anchorcore.yolo.versions import VERSIONS, Version
from anchorcore_backends.arrays import (
    Array,
    as_floats,
    cache_constant_result,
    get_cached_constant,
    get_namespace,
    is_array,
    unstack_axis,
)
from anchorcore_backends.dispatch import differentiable_composite

type Layout = Literal["nchw", "nhwc", "nahwc"]

_SHAPES = {"nchw": "(B, {0} * F, H, W)", "nhwc": "(B, H, W, {0} * F)", "nahwc": "(B, {0}, H, W, F)"}


class Head(NamedTuple):
    """A version on feature maps of known sizes."""

    version: Version
    anchors: AnchorSet
    grids: Grids

    def get_priors(self, like: Array) -> Array:
        """Return the ``(N, 6)`` priors with the device and dtype of `like`."""
        return get_cached_constant(
            compute_priors(self.anchors, self.grids, self.version.anchor_first), like
        )

    def get_scale_xy(self, scale_xy: float | Sequence[float] | None, like: Array) -> Array | float:
        """Return the span of the centers in cells: a number, or ``(N,)``."""
        if scale_xy is None:
            if self.version.scale_xy is None:
                raise TypeError(
                    "version 'v4' requires scale_xy: the scale_x_y of the model's cfg file, as one "
                    "number or one per level"
                )
            return self.version.scale_xy
        if not self.version.takes_scale_xy:
            raise TypeError(f"scale_xy={scale_xy!r:.60} requires version 'v4', 'v5' or 'v7'")
        if check.is_number(scale_xy):
            return check.validate_positive("scale_xy", scale_xy)
        scales = [check.validate_positive("scale_xy", x) for x in cast(Sequence[float], scale_xy)]
        if len(scales) != len(self.grids):
            raise ValueError(f"scale_xy must be 1 or {len(self.grids)} numbers, got {scales}")
        return get_cached_constant(repeat_per_row(self.anchors, self.grids, tuple(scales)), like)


def resolve_version(
    version: str, anchors: AnchorSet | None, strides: Strides | None
) -> tuple[Version, AnchorSet]:
    """Look up a version with its anchors, which are the cells if it has none."""
    spec = check.get_option("version", version, VERSIONS)
    if not spec.has_anchors:
        if strides is None or anchors is not None:
            raise TypeError(f"version {version!r} takes strides, such as (8, 16, 32), not anchors")
        return spec, _create_cell_anchors(tuple(parse_level_strides(strides)))
    if not isinstance(anchors, AnchorSet) or strides is not None:
        raise TypeError(
            f"version {version!r} takes anchors as a yolo.AnchorSet, which holds the strides too, "
            f"got anchors={anchors!r:.60} and strides={strides!r}"
        )
    return spec, anchors


def create_head(version: Version, anchors: AnchorSet, image_size: Size) -> Head:
    """Describe the head for an input of this size."""
    # Not `anchors.grids`: torch.compile cannot call a method of a cached `AnchorSet`.
    grids = compute_level_grids(check.validate_size("image_size", image_size), anchors.steps, None)
    return Head(version, anchors, tuple(grids))


@cache_constant_result
def _create_cell_anchors(steps: Steps) -> AnchorSet:
    return AnchorSet([[step[::-1]] for step in steps], strides=steps)


def flatten(
    levels: Sequence[Array],
    *,
    version: str,
    anchors: AnchorSet | None = None,
    strides: Strides | None = None,
    layout: Layout = "nchw",
) -> Array:
    """Put raw heads into the ``(B, N, F)`` rows that `decode` and the targets count in.

    Values stay as they are and keep their gradients, so a loss can take its logits from here.
    Rows are ordered by level and then, for v3 and v4, by row, column and anchor; for v5 and v7, by
    anchor, row and column. Arguments are as in `decode`, but any F will do. To save a
    transposition, the result need not be contiguous: use ``reshape``, not torch's ``view``.

    Examples:
        >>> anchors = ac.yolo.AnchorSet([[9, 9], [30, 30]], strides=[32])
        >>> head = np.arange(4.0).reshape(1, 2, 1, 2)
        >>> ac.yolo.flatten([head], version="v3", anchors=anchors)[0, :, 0]
        array([0., 2., 1., 3.])
    """
    return read_levels(levels, *resolve_version(version, anchors, strides), layout)[1]


def convert_outputs(**outputs: Array) -> Sequence[Array]:
    """Do `as_floats` on a model's outputs. Integer arrays are quantized, which is an error."""
    converted = as_floats(**outputs)
    for (name, output), floats in zip(outputs.items(), converted, strict=True):
        if floats is not output and is_array(output) and "int" in (dtype := get_dtype_name(output)):
            raise ValueError(
                f"{name} must hold floats, got dtype {dtype}: dequantize a quantized export first, "
                f"as ({name} - zero_point) * scale in float32"
            )
    return converted


def read_levels(
    levels: Sequence[Array], version: Version, anchors: AnchorSet, layout: Layout
) -> tuple[Head, Array]:
    """Validate raw heads, and return their description and their ``(B, N, F)`` rows."""
    check.get_option("layout", layout, _SHAPES)
    if is_array(levels) or len(levels) != len(anchors.masks):
        actual = (
            f"one array of shape {tuple(np.shape(levels))}" if is_array(levels) else len(levels)
        )
        raise ValueError(
            f"levels must be a list of {len(anchors.masks)} raw heads, one per stride, got "
            f"{actual} (yolo.detect takes an exported model's output)"
        )
    levels = convert_outputs(**{f"levels[{i}]": x for i, x in enumerate(levels)})
    grids, rows = _concatenate_levels(*levels, version=version, anchors=anchors, layout=layout)
    return Head(version, anchors, grids), rows


@differentiable_composite
def _concatenate_levels(
    *levels: Array, version: Version, anchors: AnchorSet, layout: Layout
) -> tuple[Grids, Array]:
    views = [_view_by_cell(i, x, len(anchors.masks[i]), layout) for i, x in enumerate(levels)]
    if any(x.shape[0] != views[0].shape[0] or x.shape[-1] != views[0].shape[-1] for x in views):
        raise ValueError(
            f"levels must all have shape {_SHAPES[layout].format('A')} with the same B and F for "
            f"layout {layout!r}, got {[tuple(x.shape) for x in levels]}"
        )
    grids = tuple((int(x.shape[1]), int(x.shape[2])) for x in views)
    _validate_grids(grids, anchors)

    xp = get_namespace(levels[0])
    blocks: list[Array] = []
    for x in views:
        batch_size, height, width, anchor_count, channels = x.shape
        if version.anchor_first:
            cells = xp.reshape(x, (batch_size, height * width, anchor_count, channels))
            blocks += unstack_axis(cells, 2)
        else:
            blocks.append(xp.reshape(x, (batch_size, height * width * anchor_count, channels)))
    if not is_channel_major(version, layout):
        return grids, xp.concat(blocks, axis=1)
    return grids, xp.concat([x.mT for x in blocks], axis=2).mT


def is_channel_major(version: Version, layout: Layout) -> bool:
    """Tell whether `read_levels` keeps each channel contiguous, to save a transposition."""
    return layout == "nchw" and version.anchor_first


def _view_by_cell(level: int, x: Array, anchor_count: int, layout: Layout) -> Array:
    """View one level as ``(B, H, W, A, F)``."""
    xp = get_namespace(x)
    if layout == "nahwc" and x.ndim == 5 and x.shape[1] == anchor_count:
        return xp.permute_dims(x, (0, 2, 3, 1, 4))
    if layout != "nahwc" and x.ndim == 4:
        channels_last = x if layout == "nhwc" else xp.permute_dims(x, (0, 2, 3, 1))
        if channels_last.shape[3] % anchor_count == 0:
            return xp.reshape(
                channels_last,
                (*channels_last.shape[:3], anchor_count, channels_last.shape[3] // anchor_count),
            )
    raise ValueError(
        f"levels[{level}] must have shape {_SHAPES[layout].format(anchor_count)} for layout "
        f"{layout!r}, with F channels for each anchor, got {tuple(x.shape)}"
    )


def _validate_grids(grids: Grids, anchors: AnchorSet) -> None:
    """Require an image size for which every level has ``ceil(size / stride)`` cells."""
    for axis in (0, 1):
        spans = [(g[axis], step[axis]) for g, step in zip(grids, anchors.steps, strict=True)]
        if max((n - 1) * step for n, step in spans) >= min(n * step for n, step in spans):
            sizes = (np.multiply(grids, anchors.steps).round().astype(int)).tolist()
            raise ValueError(
                f"levels must agree on the image size, but feature maps of {grids} at strides "
                f"{anchors.strides} mean images of {sizes}: give the strides in the heads' order"
            )
