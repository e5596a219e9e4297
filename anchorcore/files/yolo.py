"""YOLO rows: a class, a box or polygon in fractions of the image, and an optional confidence."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anchorcore.boxes import convert
from anchorcore.files import text
from anchorcore.files.context import BOUNDS_TOLERANCE, ReadContext, check_not_corners
from anchorcore.files.discovery import Entry, read_entries
from anchorcore.files.errors import InputError
from anchorcore.files.labels import Labels
from anchorcore_backends.arrays import Array
from anchorcore_backends.dispatch import engine

# Oriented boxes may exceed their image. Pixel coordinates and a visibility of 2 exceed this range.
_MIN_COORDINATE, _MAX_COORDINATE = -0.5, 1.5
_NO_QUAD = [math.nan] * 8
_QUAD_LENGTHS = (8, 9)  # without and with a confidence
_MIN_UNIFORM_ROWS = 10  # this many polygons with one vertex count are unlikely to be outlines
_KEYPOINTS_HINT = "if keypoints follow the box, pass keypoints=True or a data.yaml with kpt_shape"
_TRACK_IDS_HINT = "if the last column is a track id, pass track_ids=True"

# The columns of a parsed row.
_CLASS = 0
_BOX = slice(1, 5)  # center and size
_SCORE = 5
_POLYGON_LENGTH = 6  # the count of numbers after a polygon's class; 0 for a box
_POSE_EVIDENCE = 7  # see `_rate_pose_evidence`
_MAY_BE_TRACK = 8  # 1 if the last two columns are plausible as a confidence and a track id
_QUAD = slice(9, 17)


class ParsedFiles(NamedTuple):
    """The rows of all files, in file order."""

    entries: list[Entry]
    row_counts: Array
    rows: Array


def read_yolo(entries: Sequence[Entry], context: ReadContext, keypoint_values: int = 0) -> Labels:
    """Read YOLO files. In a pose dataset, each box is followed by `keypoint_values` numbers."""
    entries, row_counts, rows = parse_files(entries, context, keypoint_values)
    names, paths = [entry.name for entry in entries], [entry.image_path for entry in entries]
    sizes = context.resolve_image_sizes(names, paths, names_are_stems=True)
    is_kept = (sizes[:, 0] > 0) | (row_counts == 0)
    for i in np.flatnonzero(~is_kept):
        context.add_skipped("label files whose image size is unknown", entries[i].label_path)
    if len(rows) and not row_counts[is_kept].any():
        raise InputError(
            f"{entries[np.argmin(is_kept)].label_path}: YOLO labels are fractions of their image, "
            "and no image file gives its size: pass the image directory as images=, or their "
            "(height, width) as image_sizes=",
            "image_sizes",
        )
    entries = [entry for entry, keep in zip(entries, is_kept, strict=True) if keep]
    rows, sizes = rows[np.repeat(is_kept, row_counts)], sizes[is_kept]
    image_index = np.repeat(np.arange(len(entries)), row_counts[is_kept])
    for description, mask in {
        "polygon rows among boxes": rows[:, _POLYGON_LENGTH] > 0,  # or a missing line break
        "rows with a confidence among others, perhaps predictions": ~np.isnan(rows[:, _SCORE]),
    }.items():
        if not mask.all():
            context.add_note(description, [entries[i].name for i in image_index[mask]])
    data = Labels(
        **scale_rows(rows, sizes[image_index]),
        image_index=image_index,
        image_sizes=sizes,
        image_names=[entry.name for entry in entries],
        image_paths=[entry.image_path for entry in entries],
        class_names=context.class_names or (),
    )
    if len(rows) and not rows[:, _POLYGON_LENGTH].any():
        first_path = entries[image_index[0]].label_path
        check_not_corners(first_path, data, rows[:, _BOX], "class cx cy w h")
    return context.finalize_labels(data)


def parse_files(
    entries: Sequence[Entry], context: ReadContext, keypoint_values: int = 0
) -> ParsedFiles:
    """Parse all rows, and reject a dataset whose column layout is ambiguous."""
    parse_row = functools.partial(_parse_row, context, keypoint_values)
    files = list(read_entries(entries, parse_row, context))
    rows = np.reshape([row for _, file_rows in files for row in file_rows], (-1, _QUAD.stop))
    row_paths = [entry.label_path for entry, file_rows in files for _ in file_rows]
    if context.track_ids is None:
        _check_not_tracks(rows, row_paths)
    _check_not_pose(rows, row_paths)
    if context.confidence is None:
        _check_column_order(rows, row_paths)
    repeating = [
        entry.label_path
        for entry, file_rows in files
        if len(set(map(tuple, file_rows))) < len(file_rows)
    ]
    context.add_note("label files that repeat a row, kept as often as it is written", repeating)
    row_counts = np.array([len(file_rows) for _, file_rows in files], np.int64)
    return ParsedFiles([entry for entry, _ in files], row_counts, rows)


def scale_rows(rows: Array, image_sizes: Array) -> dict[str, Array]:
    """Return the `Labels` fields of parsed `rows`, in pixels of each row's ``(height, width)``."""
    scale = image_sizes[:, None, ::-1]
    scores, quads = rows[:, _SCORE], rows[:, _QUAD].reshape(-1, 4, 2)
    return {
        "boxes": (_to_corners(rows[:, _BOX]).reshape(-1, 2, 2) * scale).reshape(-1, 4),
        "labels": rows[:, _CLASS].astype(np.int64),
        "scores": None if np.isnan(scores).all() else scores,
        "quads": quads * scale if len(rows) and not np.isnan(quads).any() else None,
    }


def _parse_row(context: ReadContext, keypoint_values: int, line: str) -> list[float]:
    """Return the columns of one row, with NaN for those that it lacks."""
    try:
        values = text.parse_numbers(text.split_row(line))
    except InputError as error:
        raise InputError(f"{error}; a YOLO row is class cx cy w h") from None
    if len(values) < 5 + keypoint_values:
        expected = f"class cx cy w h and {keypoint_values} keypoint values"
        expected = expected if keypoint_values else "class cx cy w h, or a class and a polygon"
        raise InputError(f"expected {expected}, got {line!r:.80}")
    label = text.parse_class_id(values.pop(0), context.class_names)
    # Trackers omit the id in frames without a confirmed track.
    ends_with_id = len(values) > 4 + keypoint_values and values[-1].is_integer()
    if context.track_ids and ends_with_id:
        values.pop()
        ends_with_id = False
    if context.keypoints and not keypoint_values:
        del values[4 : -1 if context.requires_scores else None]
    length = len(values)
    pose_evidence = _rate_pose_evidence(values) if length > 5 and context.keypoints is None else 0
    score = math.nan
    if (length - keypoint_values) % 2:
        score = values.pop(0 if context.confidence == "second" else -1)
    elif context.requires_scores and not ends_with_id:
        raise InputError(f"expected a confidence after the coordinates, got {line!r:.80}")
    if keypoint_values:
        del values[4:]
    if min(values) < _MIN_COORDINATE or max(values) > _MAX_COORDINATE or score < 0 or score > 1:
        raise _create_range_error(values, score, ends_with_id)
    if len(values) == 4:
        return [label, *values, score, 0, 0, 0, *_NO_QUAD]
    may_be_track = ends_with_id and length % 2 == 0 and length != 8 and 0 < values[-2] < 1
    xs, ys = values[::2], values[1::2]
    x1, y1, x2, y2 = min(xs), min(ys), max(xs), max(ys)
    box = (x1 + x2) / 2, (y1 + y2) / 2, x2 - x1, y2 - y1
    quad = values if len(values) == 8 else _NO_QUAD
    return [label, *box, score, length, pose_evidence, may_be_track, *quad]


def _create_range_error(values: Sequence[float], score: float, ends_with_id: bool) -> InputError:
    hints = {}
    if ends_with_id and max(values[:4]) <= _MAX_COORDINATE:
        hints["track_ids"] = _TRACK_IDS_HINT
    if len(values) > 4:
        hints["keypoints"] = _KEYPOINTS_HINT
    if min(values) < _MIN_COORDINATE or max(values) > _MAX_COORDINATE:
        cause = f"coordinates must be fractions of the image, got {max(values, key=abs):g}"
        if max(map(abs, values[:4])) > _MAX_COORDINATE:
            cause += ": divide pixels by the image's width and height"
    else:
        cause = f"a confidence must be from 0 to 1, got {score:g}"
    return InputError("; ".join([cause, *hints.values()]), next(reversed(hints), None))


def _rate_pose_evidence(values: Sequence[float]) -> int:
    """Return 1 for a box that contains all points, 2 if its size is also an outlying vertex, or 0.

    A keypoint is ``x y`` or ``x y visibility``, and at 0, 0 if it is not labeled.
    """
    evidence, (cx, cy, w, h) = 0, values[:4]
    for step in (2, 3):
        points = [xy for xy in zip(values[4::step], values[5::step], strict=False) if any(xy)]
        if all(abs(x - cx) <= 0.6 * w and abs(y - cy) <= 0.6 * h for x, y in points):
            xs, ys = zip((cx, cy), *points, strict=True)
            distance = max(min(xs) - w, w - max(xs), min(ys) - h, h - max(ys))
            extent = max(max(xs) - min(xs), max(ys) - min(ys))
            # A rotated box's corner may lie beyond the other three by up to their extent.
            if distance > extent * (1 if len(values) in _QUAD_LENGTHS else 0.25):
                return 2
            evidence = 1
    return evidence


def _check_not_tracks(rows: Array, row_paths: Sequence[Path | None]) -> None:
    """Reject polygons that are all plausible as a shorter shape followed by two other columns."""
    indices = np.flatnonzero(rows[:, _POLYGON_LENGTH])
    if not len(indices):
        return
    if rows[indices, _MAY_BE_TRACK].all():
        raise InputError(
            f"{row_paths[indices[0]]}: the rows may be tracking output, a box followed by a "
            "confidence and a track id, or polygons: pass track_ids=True or track_ids=False",
            "track_ids",
        )
    if len(rows) >= _MIN_UNIFORM_ROWS and (rows[:, _POLYGON_LENGTH] == 6).all():
        raise InputError(
            f"{row_paths[0]}: all rows have 7 columns, so they may be boxes followed by two other "
            "values, or three-point polygons: pass keypoints=True to read the boxes, or "
            "keypoints=False for polygons",
            "keypoints",
        )


def _check_not_pose(rows: Array, row_paths: Sequence[Path | None]) -> None:
    """Reject polygons that all have one length and are plausible as boxes with keypoints."""
    if len(lengths := np.unique(rows[:, _POLYGON_LENGTH])) != 1:
        return
    is_plausible, is_likely = rows[:, _POSE_EVIDENCE] >= 1, rows[:, _POSE_EVIDENCE] == 2
    is_uniform = len(rows) >= _MIN_UNIFORM_ROWS and lengths[0] not in _QUAD_LENGTHS
    if is_likely.mean() > 0.5 or (is_uniform and is_plausible.mean() > 0.8):
        raise InputError(
            f"{row_paths[is_plausible.argmax()]}: the rows may be boxes followed by keypoints, or "
            "polygons: pass keypoints=True or keypoints=False, or the dataset's data.yaml",
            "keypoints",
        )


def _to_corners(boxes: Array) -> Array:
    with engine("array"):  # compiling would take longer than the computation
        return convert(boxes, "cxcywh", "xyxy")


def _check_column_order(rows: Array, row_paths: Sequence[Path | None]) -> None:
    """Reject a dataset whose boxes fit their images only if the confidence is the second column.

    A single row is rarely conclusive, since all five numbers are fractions.
    """
    scored = np.flatnonzero(~np.isnan(rows[:, _SCORE]))
    outside_if_last, outside_if_second = (
        (np.abs(_to_corners(rows[scored, start : start + 4]) - 0.5) > 0.5 + BOUNDS_TOLERANCE).any(1)
        for start in (_BOX.start, _BOX.start + 1)
    )
    if outside_if_last.sum() > max(2 * outside_if_second.sum(), len(scored) / 10):
        raise InputError(
            f"{row_paths[scored[outside_if_last.argmax()]]}: read as class cx cy w h confidence, "
            f"{outside_if_last.sum()} of the dataset's {len(scored)} boxes leave their image, but "
            f"{outside_if_second.sum()} do if the confidence is the second column: pass "
            'confidence="second" or confidence="last"',
            "confidence",
        )
