"""The list with a line per image: ``path x1,y1,x2,y2,class x1,y1,x2,y2,class ...``."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from anchorcore.files import text
from anchorcore.files.context import ReadContext, is_systematic
from anchorcore.files.errors import InputError
from anchorcore.files.labels import Labels

# A path may hold spaces, so it runs to the last suffix. Without one, it ends at the first space.
_LINE = re.compile(r"""(.*\.[A-Za-z]\w{1,4})["']?(?:\s(.*))?|(\S+)\s([^,]*,.*)""")
_ROW = re.compile(r"""\.[A-Za-z]\w{1,4}["']?[\s,;]+[-\d]|[^\d\s,;.]\S{0,99}\s+\d+(, ?\d+){4}""")
# Within a path, this means that a line break is missing.
_OBJECT = re.compile(r"\s[-\d.]+(, ?[-\d.]+){4}")
_EXPECTED = "expected an image path, then x1,y1,x2,y2,class for each object"


def read_list(path: Path, context: ReadContext) -> Labels:
    """Read a list. Each line is an image, even if its path was listed before."""
    names = context.class_names
    rows = text.parse_lines(path, context.read_lines(path), lambda line: _parse_line(line, names))
    image_names = [name for name, _ in rows]
    objects = np.array([value for _, values in rows for value in values]).reshape(-1, 5)
    if is_systematic(inverted := (objects[:, 2:4] < objects[:, :2]).any(axis=1)):
        raise InputError(
            f"{path}: {inverted.sum():,} of {len(objects):,} boxes end before they start: if the "
            "columns are x,y,width,height, convert them to x1,y1,x2,y2"
        )
    paths = context.image_finder.find_all(image_names, context.list_image_directories(path.parent))
    data = Labels(
        boxes=objects[:, :4],
        labels=objects[:, 4],
        image_index=np.repeat(np.arange(len(rows)), [len(values) // 5 for _, values in rows]),
        image_sizes=context.resolve_image_sizes(image_names, paths),
        image_names=image_names,
        image_paths=paths,
        class_names=names or (),
    )
    return context.finalize_labels(data)


def is_list_row(line: str) -> bool:
    """Return whether `line` is a path followed by objects, even malformed ones."""
    return "," in line and bool(_ROW.search(line))


def _parse_line(line: str, class_names: Sequence[str] | None) -> tuple[str, list[float]]:
    """Return a line's path, and five numbers for each object."""
    if not (match := _LINE.fullmatch(line)) or _OBJECT.search(match[1] or ""):
        raise InputError(f"{_EXPECTED}, got {line!r:.80}")
    objects = " ".join(text.strip_comment(match[2] or match[4] or "").split())
    values = []
    for item in objects.replace(", ", ",").replace(" ,", ",").split():
        if len(fields := item.split(",")) != 5:
            raise InputError(f"{_EXPECTED}, got {item!r:.60} for an object")
        values += text.parse_numbers(fields)
        text.parse_class_id(values[-1], class_names)
    return (match[1] or match[3]).strip("\"'"), values
