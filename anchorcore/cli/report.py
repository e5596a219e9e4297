"""The HTML report: one page with no scripts and no links, whose figures are inline SVG."""

import base64
import io
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from PIL import Image, ImageOps

from anchorcore.analysis.results import Coverage, ImageTrouble
from anchorcore.cli import tables
from anchorcore.cli.snippets import Snippet
from anchorcore.cli.tables import Outcome
from anchorcore_backends.arrays import Array

_MAX_IMAGES, _MAX_BOXES, _THUMBNAIL_SIZE = 6, 2000, (640, 640)
_CHART_SIDE, _CHART_CELLS = 400, 50  # of the chart of sizes, in SVG units and in histogram cells
_ROOT = r"(?:[\\/]|[A-Za-z]:[\\/]|~\w*/)"
_QUOTED_DIRECTORY = re.compile(rf"""(?<=\s['"])(?={_ROOT})[^'"]*[\\/]""")
_UNQUOTED_DIRECTORY = re.compile(rf"(?<!\S)(?={_ROOT}).*[\\/]")
_STATES = ("matched", "rescued", "missed")


def render_template(template_name: str, /, **values: Any) -> str:
    """Render an HTML template of this package, with all values escaped."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("anchorcore.cli", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = tables.escape_unprintable
    return environment.get_template(template_name).render(**values)


def strip_local_paths(message: str, dataset: Path) -> str:
    """Make the paths in `message` relative to `dataset`, and reduce other paths to file names."""
    root = Path(os.path.abspath(os.path.expanduser(dataset)))  # noqa: PTH100, PTH111
    root = root if root.is_dir() else root.parent
    if root.parent != root:
        prefix = rf"(?<![^\s'\"]){re.escape(str(root))}"
        message = re.sub(rf"{prefix}(?:([\\/])|$)", lambda match: "" if match[1] else ".", message)
    return _UNQUOTED_DIRECTORY.sub("", _QUOTED_DIRECTORY.sub("", message))


def render_coverage_report(
    labels: Path, outcomes: Sequence[Outcome], summary: str, snippet: Snippet | None
) -> str:
    """Return the page for one outcome, or for the outcomes before and after fitting."""
    first, last = outcomes[0], outcomes[-1]
    octaves = _compute_octave_range(outcomes)
    titles = ["Before", "After"] if len(outcomes) > 1 else [""]
    name = Path(os.path.abspath(labels)).name  # noqa: PTH100
    notes = *first.detector.notes, *first.coverage.data.notes
    sides = [2.0**exponent for exponent in range(octaves[0], octaves[1] + 1)]
    images = last.coverage.worst_images(_MAX_IMAGES)
    return render_template(
        "report.html",
        name=name,
        settings=[*tables.format_dataset(name, first.coverage), *first.detector.format_settings()],
        detector=first.detector,
        notes=[strip_local_paths(note, labels) for note in notes],
        summary=summary,
        snippet=snippet,
        overview=tables.tabulate_overview(outcomes),
        side=_CHART_SIDE,
        cell=_CHART_SIDE / _CHART_CELLS,
        ticks=[(f"{side:g}", _to_chart_units(side, octaves)) for side in sides],
        charts=[_create_chart(*pair, octaves) for pair in zip(titles, outcomes, strict=True)],
        tables=[
            tables.tabulate_sizes(outcomes),
            tables.tabulate_classes(outcomes),
            tables.tabulate_levels(last),
        ],
        figures=[_create_figure(last.coverage, image, labels) for image in images],
    )


def _classify_objects(coverage: Coverage) -> Array:
    """Return each object's index in `_STATES`."""
    return coverage.rescued + 2 * coverage.missed


def _compute_octave_range(outcomes: Sequence[Outcome]) -> tuple[int, int]:
    """Return the base-2 exponents of the chart's limits, to which larger values are clipped."""
    sides = np.concatenate([outcomes[0].coverage.wh, *(o.coverage.layout.wh for o in outcomes)])
    smallest, largest = np.clip([sides.min(), sides.max()], 0.5, 8192)
    return math.ceil(math.log2(smallest)) - 1, math.floor(math.log2(largest)) + 1


def _to_chart_units(sides: Array, octaves: tuple[int, int]) -> Array:
    low, high = octaves
    return (np.log2(np.clip(sides, 2.0**low, 2.0**high)) - low) * _CHART_SIDE / (high - low)


def _create_chart(title: str, outcome: Outcome, octaves: tuple[int, int]) -> dict[str, Any]:
    """Bin the objects' sizes. A cell shows the worst state that a third of its objects reach."""
    coverage = outcome.coverage
    x, y = (
        np.minimum(
            _to_chart_units(coverage.wh, octaves) * _CHART_CELLS // _CHART_SIDE, _CHART_CELLS - 1
        )
        .astype(np.int64)
        .T
    )
    keys = (x * _CHART_CELLS + y) * len(_STATES) + _classify_objects(coverage)
    counts = np.bincount(keys, minlength=_CHART_CELLS**2 * len(_STATES)).reshape(
        _CHART_CELLS, _CHART_CELLS, -1
    )
    totals, cells = counts.sum(axis=2), []
    for column, row in np.argwhere(totals).tolist():
        state_counts, total = counts[column, row].tolist(), int(totals[column, row])
        state = max(i for i in range(len(_STATES)) if 3 * sum(state_counts[i:]) >= total)
        opacity = 0.3 + 0.7 * math.log1p(total) / math.log1p(totals.max())
        cells.append(
            (column, _CHART_CELLS - 1 - row, _STATES[state], opacity, total, state_counts[-1])
        )
    shapes = coverage.by_shape() if outcome.detector.has_shapes else []
    anchors = [(*_to_chart_units([shape.width, shape.height], octaves), shape) for shape in shapes]
    return {"title": title, "cells": cells, "anchors": anchors}


def _create_figure(coverage: Coverage, image: ImageTrouble, labels: Path) -> dict[str, Any]:
    """Return the template values of one resized image, with the worst objects drawn last."""
    data = coverage.data
    objects = np.flatnonzero(coverage.image_index == image.image_index)
    states = _classify_objects(coverage)[objects]
    boxes = []
    for i in np.argsort(states, kind="stable")[-_MAX_BOXES:].tolist():
        row = coverage.object_index[objects[i]]
        xywh = *data.boxes[row, :2].tolist(), *coverage.wh[objects[i]].tolist()
        boxes.append((*xywh, _STATES[states[i]], data.class_names[data.labels[row]]))
    return {
        "image": image._replace(name=strip_local_paths(image.name, labels)),
        "size": data.image_sizes[image.image_index].tolist(),
        "boxes": boxes,
        "thumbnail": _encode_thumbnail(data.image_paths[image.image_index]),
    }


def _encode_thumbnail(path: Path | None) -> str | None:
    """Return a thumbnail as base64 JPEG, or None if the image cannot be read."""
    if path is None:
        return None
    try:
        with Image.open(path) as thumbnail:
            thumbnail.thumbnail(_THUMBNAIL_SIZE)
            upright = ImageOps.exif_transpose(thumbnail).convert("RGB")
        upright.save(jpeg := io.BytesIO(), "JPEG", quality=75)
    # ultralytics patches `Image.open` to import a HEIF plugin for any file that it cannot identify.
    except (OSError, ValueError, ImportError, Image.DecompressionBombError):
        return None
    return base64.b64encode(jpeg.getvalue()).decode()
