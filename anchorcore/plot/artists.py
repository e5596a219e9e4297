"""The matplotlib artists that all plots use: an image, outlines and captions."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from anchorcore._extras import require_extra
from anchorcore.rotated import to_corners
from anchorcore_backends.arrays import Array, as_floats, to_numpy

with require_extra("plot"):
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.collections import PolyCollection
    from matplotlib.colors import to_rgb
    from matplotlib.patches import Rectangle
    from matplotlib.text import Text

__all__ = [
    "Axes",
    "Rectangle",
    "draw_caption",
    "draw_outlines",
    "escape_text",
    "get_color",
    "prepare_axes",
    "pyplot",
    "to_polygons",
]

#: Bright enough to be visible on images.
_PALETTE = (
    *("#00d0ff", "#ffd21f", "#3ddc6b", "#ff5fd2", "#a78bff"),
    *("#ff8a2b", "#ff4d4d", "#2f7bff", "#c6f23a", "#19b8a6"),
)
_CHANNELS = (1, 3, 4)
_CONTROL_CHARACTER = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def get_color(index: int) -> str:
    """Return the color of a class or an object."""
    return _PALETTE[index % len(_PALETTE)]


def prepare_axes(image: Array | None, ax: Axes | None) -> Axes:
    """Show `image`, if any, with y down and pixel ``(i, j)`` from ``(j, i)`` to ``(j+1, i+1)``."""
    pixels = None if image is None else _to_rgb_pixels(image)
    ax = pyplot.subplots()[1] if ax is None else ax
    if pixels is not None:
        height, width = pixels.shape[:2]
        ax.imshow(pixels, extent=(0, width, height, 0), origin="upper")
        ax.set(xlim=(0, width), ylim=(height, 0))
    elif not ax.has_data():
        ax.set_aspect("equal")
        ax.yaxis.set_inverted(True)
    return ax


def _to_rgb_pixels(image: Array) -> Array:
    """Return ``(H, W, 3 or 4)``, as bytes or from 0 to 1."""
    pixels = to_numpy(image)
    shape = pixels.shape
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    elif pixels.ndim == 3 and shape[2] not in _CHANNELS:
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNELS or not pixels.size:
        actual = shape or type(image).__name__
        raise ValueError(f"image must be (H, W), (H, W, C) or (C, H, W), C 1, 3 or 4, got {actual}")
    if pixels.dtype != np.uint8:  # such as a network's normalized input
        pixels = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
        low, high = pixels.min(initial=0), pixels.max(initial=1)
        pixels = (pixels - low) / (high - low)
    return np.repeat(pixels, 3, axis=2) if pixels.shape[2] == 1 else pixels


def to_polygons(boxes: Array, rotated: bool = False) -> Array:
    """Return the ``(N, 4, 2)`` corners of ``(N, 4)`` boxes or, if `rotated`, ``(N, 5)`` boxes."""
    boxes, width = to_numpy(as_floats(boxes=boxes)[0]).astype(np.float64), 5 if rotated else 4
    shape = boxes.shape
    if shape in ((0,), (width,)):
        boxes = boxes.reshape(-1, width)
    if boxes.ndim != 2 or boxes.shape[1] != width:
        hint = "; pass rotated=True for cx, cy, w, h, angle, or drop a class or score column"
        raise ValueError(
            f"boxes must have shape (N, {width}) if rotated={rotated}, got {shape}"
            f"{hint if shape[-1:] == (5,) and not rotated else ''}"
        )
    return to_corners(boxes) if rotated else boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]


def escape_text(text: str) -> str:
    """Replace control characters other than line breaks, which SVG forbids, with escapes."""
    return _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)


def draw_outlines(ax: Axes, corners: Array, colors: Sequence[Any], **style: Any) -> None:
    """Draw ``(N, 4, 2)`` corners as one artist, which is fast for thousands of boxes."""
    finite = np.flatnonzero(np.isfinite(corners).all(axis=(1, 2))).tolist()
    edges = [colors[i] for i in finite]
    ax.add_collection(PolyCollection(corners[finite], facecolors="none", edgecolors=edges, **style))
    ax.autoscale_view()


def draw_caption(ax: Axes, x: float, y: float, text: str, color: Any, **style: Any) -> Text:
    """Draw `text` literally, never as math, in black or white on a patch of `color`."""
    is_light = np.dot(to_rgb(color), (0.3, 0.59, 0.11)) > 0.5
    patch = {"facecolor": color, "linewidth": 0, "pad": 1.5}
    style = {"fontsize": 8, "ha": "left", "va": "top", **style}
    text_color = "black" if is_light else "white"
    return ax.text(
        x,
        y,
        escape_text(text),
        color=text_color,
        bbox=patch,
        parse_math=False,
        usetex=False,
        **style,
    )
