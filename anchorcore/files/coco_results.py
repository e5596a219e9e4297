"""COCO results files as columns, with a streaming decoder for the standard value types."""

import codecs
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from anchorcore._extras import require_extra
from anchorcore.files import text
from anchorcore.files.coco import parse_quads
from anchorcore.files.coco_json import read_dataset
from anchorcore.files.coco_table import Table, normalize_image_id, parse_integer
from anchorcore.files.context import ReadContext
from anchorcore.files.errors import InputError
from anchorcore.files.quads import enclose_quads
from anchorcore_backends.arrays import Array

with require_extra("files"):
    import msgspec

_CHUNK_BYTES = 1 << 16  # small enough for the decoded objects to stay in the CPU cache
_TAIL_BYTES = 1 << 10  # the end of a chunk, in which a record separator is searched for
_RECORD_SEPARATOR = re.compile(rb"\}\s*(,)\s*\{")
_MAX_EXACT_INTEGER = 2**53 - 1


class ResultColumns(NamedTuple):
    """The fields of N detections, in file order."""

    distinct_image_ids: Sequence[int | str]
    image_id_index: Array  # (N,): indices into `distinct_image_ids`
    category_ids: Array
    xywh: Array
    scores: Array
    has_file_names: bool
    quads: Array | None = None


class _Result(msgspec.Struct, gc=False, omit_defaults=True):
    """A detection whose values are all floats, so that its MessagePack form has a fixed layout."""

    image_id: float
    category_id: float
    bbox: tuple[float, float, float, float]
    score: float
    # These fields fail validation if present, which selects the general decoder.
    poly: None = None
    attributes: None = None
    rotation: None = None
    angle: None = None


def _create_packed_dtype() -> np.dtype[np.void]:
    """Return the layout of a `_Result` in MessagePack, whose floats are big-endian float64."""
    values = [1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5]
    packed = msgspec.msgpack.encode(_Result(1.5, 2.5, (3.5, 4.5, 5.5, 6.5), 7.5))
    return np.dtype(
        {
            "names": ["image_id", "category_id", "x", "y", "width", "height", "score"],
            "formats": [">f8"] * len(values),
            "offsets": [packed.index(np.array(value, ">f8").tobytes()) for value in values],
            "itemsize": len(packed),
        }
    )


_PACKED_DTYPE = _create_packed_dtype()
_DECODER = msgspec.json.Decoder(list[_Result])


def read_results(path: Path, context: ReadContext) -> ResultColumns:
    """Read a results list, or the annotations of a dataset that have scores."""
    with text.open_binary(context.add_source(path), "JSON") as file:
        columns = _decode_standard_results(file)
    return columns or _read_general_results(path, context)


def _decode_standard_results(file: BinaryIO) -> ResultColumns | None:
    """Decode a list of results with numeric values in range, or return None for other content."""
    blocks, has_file_names = list[Array](), False
    field_names = _PACKED_DTYPE.names or ()
    row_dtype = np.dtype([(name, np.float64) for name in field_names])
    try:
        for chunk in _split_list(file):
            rows = _DECODER.decode(chunk)
            # MessagePack copies the values into a buffer faster than Python reads attributes.
            packed = msgspec.msgpack.encode(rows)
            offset = len(packed) - len(rows) * _PACKED_DTYPE.itemsize
            has_file_names = has_file_names or (not blocks and b'"file_name"' in chunk)
            blocks.append(np.frombuffer(packed, _PACKED_DTYPE, offset=offset).astype(row_dtype))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    tables = [block.view(np.float64).reshape(-1, len(field_names)) for block in blocks]
    image_ids, category_ids, xywh, scores = (
        np.concatenate([table[:, columns] for table in tables])
        for columns in (0, 1, slice(2, 6), 6)
    )
    limits = (_MAX_EXACT_INTEGER, _MAX_EXACT_INTEGER, text.MAX_NUMBER, text.MAX_NUMBER)
    for values, limit in zip((image_ids, category_ids, xywh, scores), limits, strict=True):
        if max(values.max(initial=0), -values.min(initial=0)) > limit:
            return None
    # Detectors write an image's detections together, so only the first of each run is looked up.
    starts = np.flatnonzero(np.diff(image_ids, prepend=np.nan))
    distinct_ids, run_index = np.unique(image_ids[starts], return_inverse=True)
    integer_categories = category_ids.astype(np.int64)
    if (distinct_ids % 1).any() or (integer_categories != category_ids).any():
        return None
    image_id_index = np.repeat(run_index, np.diff(starts, append=len(image_ids)))
    id_list = distinct_ids.astype(np.int64).tolist()
    return ResultColumns(id_list, image_id_index, integer_categories, xywh, scores, has_file_names)


def _split_list(file: BinaryIO) -> Iterator[bytes]:
    """Split a JSON list of objects into shorter lists.

    A split inside a string or a nested value gives invalid JSON, and so never wrong values.
    """
    buffer = file.read(_CHUNK_BYTES).removeprefix(codecs.BOM_UTF8)
    while block := file.read(max(_CHUNK_BYTES, len(buffer) // 2)):
        if separator := _RECORD_SEPARATOR.search(buffer, max(len(buffer) - _TAIL_BYTES, 0)):
            yield b"".join((memoryview(buffer)[: separator.start(1)], b"]"))
            buffer = b"[" + buffer[separator.end(1) :]
        buffer += block
    yield buffer


def _read_general_results(path: Path, context: ReadContext) -> ResultColumns:
    """Read results with any value types, or locate the error in them."""
    table = Table(path, "annotations", read_dataset(path, context.encoding).annotations or [])
    quads: Array | None
    if any(table.get_column("poly")):
        quads = np.reshape(table.convert_each("poly", _parse_polygon), (-1, 4, 2))
        xywh = enclose_quads(quads)
        xywh[:, 2:] -= xywh[:, :2]
    else:
        xywh = table.parse_boxes()
        quads = parse_quads(table, xywh, context)
    scores = table.parse_numbers("score")
    if len(missing := np.flatnonzero(np.isnan(scores))):
        raise InputError(f'{table.format_location(missing[0])}: expected a finite "score"')
    return ResultColumns(
        *Table(path, "images", []).join_ids(table, "image_id", normalize_image_id),
        np.array(table.convert_column("category_id", parse_integer), np.int64),
        xywh,
        scores,
        any(table.get_column("file_name")),
        quads,
    )


def _parse_polygon(value: Any) -> list[float]:
    if not isinstance(value, list) or len(value) != 8:
        raise InputError(f"expected eight coordinates, got {value!r:.60}")
    return text.parse_numbers(value)
