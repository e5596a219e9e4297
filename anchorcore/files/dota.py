"""DOTA: a text file per image, with rows ``x1 y1 x2 y2 x3 y3 x4 y4 class difficult``."""

import re
from collections.abc import Sequence

import numpy as np

from anchorcore.files import text
from anchorcore.files.context import ReadContext
from anchorcore.files.discovery import Entry, read_entries
from anchorcore.files.errors import InputError
from anchorcore.files.labels import Labels
from anchorcore.files.quads import enclose_quads

_HEADER = re.compile(r"'?(imagesource|gsd|acquisition dates?)'? ?:", re.IGNORECASE)


def read_dota(entries: Sequence[Entry], context: ReadContext) -> Labels:
    """Read DOTA files. Any nonzero difficulty counts as difficult."""
    files = [
        (entry, list(filter(None, rows)))
        for entry, rows in read_entries(entries, _parse_row, context)
    ]
    rows = [row for _, file_rows in files for row in file_rows]
    names, paths = [entry.name for entry, _ in files], [entry.image_path for entry, _ in files]
    quads = np.reshape([coordinates for coordinates, _, _ in rows], (-1, 4, 2))
    labels, class_names = context.encode_classes([name for _, name, _ in rows])
    data = Labels(
        boxes=enclose_quads(quads),
        quads=quads,
        labels=labels,
        image_index=np.repeat(np.arange(len(files)), [len(file_rows) for _, file_rows in files]),
        image_sizes=context.resolve_image_sizes(names, paths, names_are_stems=True),
        image_names=names,
        image_paths=paths,
        class_names=class_names,
        difficult=[difficult for _, _, difficult in rows],
    )
    return context.finalize_labels(data)


def is_dota_row(line: str) -> bool:
    """Return whether `line` is valid in no format but DOTA."""
    fields = text.split_row(line)
    has_quad = len(fields) > 8 and all(map(text.is_number, fields[:8]))
    return bool(_HEADER.match(line)) or (has_quad and not text.is_number(fields[8]))


def _parse_row(line: str) -> tuple[list[float], str, bool] | None:
    """Return the coordinates, class name and difficult flag, or None for a header line."""
    if _HEADER.match(line):
        return None
    if len(fields := text.split_row(line)) < 9:
        raise InputError(f"expected eight coordinates and a class, got {line!r:.80}")
    difficult = len(fields) > 9 and text.is_number(fields[-1]) and text.parse_flag(fields.pop())
    return text.parse_numbers(fields[:8]), " ".join(fields[8:]), difficult
