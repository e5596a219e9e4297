"""Decoding of the COCO fields in use. msgspec skips the others, which are mostly polygons."""

import codecs
import contextlib
import re
from pathlib import Path
from typing import Any

from anchorcore._extras import require_extra
from anchorcore.files import text
from anchorcore.files.errors import InputError, create_unsupported_error

with require_extra("files"):
    import msgspec

# Python's json module writes these non-standard literals. Strings match so that they are skipped.
_NON_FINITE = re.compile(r'("(?:[^"\\]++|\\.)*+"?)|NaN|-?Infinity')


class Attributes(msgspec.Struct, gc=False):
    """CVAT's attributes of an object."""

    rotation: Any = None


# Values are untyped, since tools write numbers as strings, ids as floats and flags as words.
class Annotation(msgspec.Struct, gc=False):
    """An object or a detection."""

    image_id: Any = None
    category_id: Any = None
    bbox: tuple[Any, ...] | None = None  # tuples cost the garbage collector less than lists
    iscrowd: Any = None
    score: Any = None
    area: Any = None
    attributes: Attributes | list[Any] | str | float | bool | None = None
    rotation: Any = None
    angle: Any = None
    poly: Any = None  # ultralytics' oriented results
    file_name: Any = None  # ultralytics' results
    segments_info: msgspec.Raw = msgspec.Raw()  # panoptic annotations


class Image(msgspec.Struct, gc=False):
    """An image."""

    id: Any = None
    file_name: Any = None
    height: Any = None
    width: Any = None


class Category(msgspec.Struct, gc=False):
    """A class."""

    id: Any = None
    name: Any = None


class Dataset(msgspec.Struct):
    """A whole file."""

    images: list[Image] | None = None
    annotations: list[Annotation] | None = None
    categories: list[Category] | None = None
    shapes: msgspec.Raw = msgspec.Raw()  # LabelMe


_DECODER: msgspec.json.Decoder[Dataset | list[Annotation]] = msgspec.json.Decoder(
    Dataset | list[Annotation]
)


def read_dataset(path: Path, encoding: str) -> Dataset:
    """Read a dataset, or a results list as a dataset that has only annotations."""
    content, document = text.read_bytes(path, "JSON"), None
    try:
        if encoding == "utf-8":  # decoding the bytes in place avoids a copy of the file
            with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError):
                document = _DECODER.decode(_strip_byte_order_mark(content))
        if document is None:
            document = _decode_text(path, text.decode_text(path, content, encoding))
    except RecursionError:
        raise InputError(f"{path}: the JSON nests deeper than Python's recursion limit") from None
    if isinstance(document, list):
        return Dataset(annotations=document)
    if document.images is None and document.annotations is None:
        if len(document.shapes):
            raise create_unsupported_error(path, "LabelMe JSON")
        raise create_unsupported_error(path, 'JSON without COCO\'s "images" or "annotations"')
    if document.annotations and all(len(row.segments_info) for row in document.annotations):
        raise create_unsupported_error(path, "COCO panoptic JSON")
    return document


def _strip_byte_order_mark(content: bytes) -> memoryview:
    return memoryview(content)[len(codecs.BOM_UTF8) * content.startswith(codecs.BOM_UTF8) :]


def _decode_text(path: Path, source: str) -> Dataset | list[Annotation]:
    """Decode JSON that may have non-finite literals, and locate any syntax error."""
    if "NaN" in source or "Infinity" in source:
        source = _NON_FINITE.sub(lambda match: match[1] or "null", source)
    try:
        return _DECODER.decode(source)
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not in COCO's format: {error}") from None
    except msgspec.DecodeError as error:
        cause, _, position = str(error).partition(" (byte ")
        content = source.encode()
        offset = int(position[:-1]) if position else len(content)
        line_number = content.count(b"\n", 0, offset) + 1
        excerpt = content[max(offset - 20, 0) : offset + 20].decode(errors="ignore")
        raise InputError(
            f"{path}, line {line_number}: this is not valid JSON: {cause.rpartition(': ')[2]}, "
            f"near {excerpt!r}"
        ) from None
