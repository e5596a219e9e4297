"""Recognition of label file formats."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path

from anchorcore.files import text
from anchorcore.files.discovery import is_numeric_row
from anchorcore.files.dota import is_dota_row
from anchorcore.files.errors import InputError, create_unsupported_error
from anchorcore.files.image_paths import is_image_name
from anchorcore.files.lists import is_list_row

#: The prefix of a per-class result file of DOTA or Pascal VOC.
RESULT_FILE_PREFIX = re.compile(r"task[12]_|comp\d_det_[a-z]+_", re.IGNORECASE)
_VISDRONE_ROW = re.compile(r"(?:-?\d+, ?){7}(?:(?:-?\d+, ?){2})?-?\d+,?")
_LABELME_KEY = re.compile(rb'"shapes"\s*:\s*\[')
_PREFIX_BYTES = 4096
_UNSUPPORTED_FORMATS = {
    "visdrone": "a file of VisDrone rows",
    "kitti": "a file of KITTI rows",
    "results": "a DOTA result file (read_detections reads those)",
}


def detect_text_format(path: Path, encoding: str) -> str | None:
    """Return the format of the first recognizable line, or "paths" for a list of image paths."""
    try:
        lines = text.read_lines(path, "text", encoding)
    except InputError:
        return None  # the reader reports the error if the file is a label file
    format = None
    for line in text.parse_lines(path, lines, str):
        if is_dota_row(line):
            return "dota"
        if is_list_row(line):
            return "list"
        if is_image_name(line.strip("\"'")):
            format = "paths"
        elif is_numeric_row(line):
            return _detect_row_format(path, line)
    return format


def detect_per_image_format(paths: Iterable[Path], encoding: str) -> str | None:
    """Return "yolo" or "dota" for the first file that has either format, or None."""
    for path in paths:
        if (format := detect_text_format(path, encoding)) in ("yolo", "dota"):
            return format
    return None


def check_supported(paths: Iterable[Path], encoding: str) -> None:
    """Raise `InputError` for the first text file in a recognized but unsupported format."""
    for path in paths:
        if description := _UNSUPPORTED_FORMATS.get(detect_text_format(path, encoding) or ""):
            raise create_unsupported_error(path, description)


def check_not_labelme(path: Path) -> None:
    """Raise `InputError` if `path` starts like a LabelMe file, of which each image has one."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        if _LABELME_KEY.search(file.read(_PREFIX_BYTES)):
            raise create_unsupported_error(path, "LabelMe JSON")


def _detect_row_format(path: Path, line: str) -> str:
    if _VISDRONE_ROW.fullmatch(line):
        return "visdrone"
    fields = text.split_row(line)
    starts_with_name = not text.is_number(fields[0])
    if len(fields) in (6, 10):
        is_in_pixels = any(text.is_number(field) and float(field) > 2 for field in fields[2:-1])
        if is_in_pixels and (RESULT_FILE_PREFIX.match(path.name) or starts_with_name):
            return "results"
    if starts_with_name and len(fields) in (15, 16):
        return "kitti"
    return "dota" if path.parent.name == "labelTxt" else "yolo"
