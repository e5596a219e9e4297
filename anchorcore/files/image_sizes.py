"""Image sizes from file headers."""

import struct
import warnings
from pathlib import Path
from typing import BinaryIO

from anchorcore._extras import require_extra

type Size = tuple[int, int]
UNKNOWN_SIZE: Size = (0, 0)

_ORIENTATION_TAG = 0x112
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)


def read_image_size(path: Path) -> Size:
    """Return the displayed ``(height, width)`` of an image, or `UNKNOWN_SIZE`."""
    with require_extra("files"):
        import imagesize

    try:
        with path.open("rb") as file:
            width, height = imagesize.get(file)
            if min(width, height) <= 0:
                return UNKNOWN_SIZE
            if _is_transposed_png_or_webp(file):
                width, height = height, width
    except OSError:
        return UNKNOWN_SIZE
    return round(height), round(width)


def _is_transposed_png_or_webp(file: BinaryIO) -> bool:
    """Read the EXIF orientation of the two formats for which imagesize ignores it."""
    file.seek(0)
    signature = file.read(4)
    if signature not in (b"\x89PNG", b"RIFF"):
        return False
    with require_extra("files"):
        from PIL import Image, PngImagePlugin, WebPImagePlugin

    # Not `Image.open`, which rejects large aerial images although no pixel is decoded here.
    plugin = WebPImagePlugin.WebPImageFile if signature == b"RIFF" else PngImagePlugin.PngImageFile
    file.seek(0)
    try:
        with warnings.catch_warnings(action="ignore"):
            exif = Image.Image.getexif(plugin(file))  # PNG's override would decode the pixels
            return exif.get(_ORIENTATION_TAG) in _TRANSPOSING_ORIENTATIONS
    except (SyntaxError, ValueError, LookupError, TypeError, EOFError, struct.error):
        return False
