"""COCO JSON datasets."""

import operator
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from anchorcore.files import text
from anchorcore.files.coco_table import Table, normalize_image_id, parse_integer
from anchorcore.files.context import ReadContext, check_not_corners
from anchorcore.files.errors import InputError
from anchorcore.files.image_paths import LABEL_DIRECTORIES
from anchorcore.files.labels import Labels, to_corners
from anchorcore.files.quads import enclose_quads, rotate_boxes
from anchorcore_backends.arrays import Array


def read_coco(path: Path, context: ReadContext) -> Labels:
    """Read a COCO file. Classes are numbered in the order of their ids."""
    return context.finalize_labels(_read_file(path, context), has_image_ids=True)


def read_coco_splits(paths: Mapping[str, Path], context: ReadContext) -> Labels:
    """Read one COCO file per split as one dataset.

    Image names get their split as a prefix. So do the image ids, if splits share any.
    """
    parts = {split: _read_file(path, context) for split, path in paths.items()}
    context.splits += parts
    name_by_id: dict[int, str] = {}
    for split, part in parts.items():
        for category_id, name in zip(part.category_ids.tolist(), part.class_names, strict=True):
            if name_by_id.setdefault(category_id, name) != name:
                raise InputError(
                    f"{paths[split]}: category {category_id} is {name!r}, but "
                    f"{name_by_id[category_id]!r} in another split: read one with split=",
                    "split",
                )
    category_ids, datasets = sorted(name_by_id), list(parts.values())
    image_ids = [image_id for part in datasets for image_id in part.image_ids]
    if len(set(image_ids)) < len(image_ids):
        image_ids = [f"{split}/{x}" for split, part in parts.items() for x in part.image_ids]
    offsets = np.cumsum([0, *(part.num_images for part in datasets)])
    columns = {
        "labels": [np.searchsorted(category_ids, x.category_ids)[x.labels] for x in datasets],
        "image_index": [x.image_index + offsets[i] for i, x in enumerate(datasets)],
        "_exact_boxes": [x.exact_boxes for x in datasets],
    }
    for field in ("boxes", "image_sizes", "crowd", "areas"):
        columns[field] = [getattr(x, field) for x in datasets]
    if any(x.scores is not None for x in datasets):
        columns["scores"] = [
            np.full(len(x.boxes), np.nan) if x.scores is None else x.exact_scores for x in datasets
        ]
    if any(x.quads is not None for x in datasets):
        columns["quads"] = [
            rotate_boxes(x.boxes, np.zeros(len(x.boxes))) if x.quads is None else x.quads
            for x in datasets
        ]
    arrays: dict[str, Array] = {field: np.concatenate(x) for field, x in columns.items()}
    data = Labels(
        **arrays,
        image_names=[f"{split}/{x}" for split, part in parts.items() for x in part.image_names],
        image_paths=[path for part in datasets for path in part.image_paths],
        image_ids=image_ids,
        class_names=[name_by_id[category_id] for category_id in category_ids],
        category_ids=category_ids,
    )
    return context.finalize_labels(data, has_image_ids=True)


def parse_quads(annotations: Table, xywh: Array, context: ReadContext) -> Array | None:
    """Return the corners of all annotations if CVAT's ``rotation`` attribute rotates any."""
    for field in ("rotation", "angle"):
        values = annotations.get_column(field)
        if any(values):
            rows = [row for row, x in enumerate(values) if text.is_number(x) and float(x)]
            if rows:
                location = annotations.format_location(rows[0])
                context.add_skipped(f'"{field}" values of unknown unit', location, len(rows))
    if not any(annotations.get_column("attributes")):
        return None
    degrees = annotations.convert_each(
        "attributes", lambda x: text.parse_numbers([getattr(x, "rotation", None) or 0])[0]
    )
    return rotate_boxes(to_corners(xywh), np.radians(degrees)) if any(degrees) else None


def _read_file(path: Path, context: ReadContext) -> Labels:
    from anchorcore.files.coco_json import read_dataset

    document = read_dataset(context.add_source(path), context.encoding)
    images, annotations, categories = (
        Table(path, key, getattr(document, key) or [])
        for key in ("images", "annotations", "categories")
    )
    if document.images is None:
        context.notes.append(
            "the file lists no images, so its numbering differs from the ground truth's: read "
            "detections with read_detections"
        )
    has_box = np.fromiter(map(operator.truth, annotations.get_column("bbox")), bool)
    if len(boxless := np.flatnonzero(~has_box)):
        location = annotations.format_location(boxless[0])
        context.add_skipped("annotations without a box", location, len(boxless))
        annotations = annotations.select_rows(has_box)
    image_ids, image_index = images.join_ids(annotations, "image_id", normalize_image_id)
    category_ids, labels = categories.join_ids(annotations, "category_id", parse_integer, sort=True)
    is_kept = np.ones(len(labels), bool)
    for reason, mask in {
        "annotations of images that are not listed": image_index < 0,
        "annotations of categories that are not listed": labels < 0,
    }.items():
        if len(dropped := np.flatnonzero(mask & is_kept)):
            context.add_skipped(reason, annotations.format_location(dropped[0]), len(dropped))
            is_kept[dropped] = False
    order = np.flatnonzero(is_kept)[np.argsort(image_index[is_kept], kind="stable")]

    xywh = annotations.parse_boxes()
    quads = parse_quads(annotations, xywh, context)
    xywh, quads = xywh[order], None if quads is None else quads[order]
    file_names = images.get_column("file_name") or [None] * len(image_ids)
    names = [str(name or image_id) for name, image_id in zip(file_names, image_ids, strict=True)]
    paths = context.image_finder.find_all(names, _list_image_roots(path, context))
    sizes = np.nan_to_num([images.parse_numbers("height"), images.parse_numbers("width")]).T
    scores = annotations.parse_numbers("score")[order]
    areas = annotations.parse_numbers("area", text.MAX_NUMBER**2)[order]
    listed_ids = categories.convert_column("id", parse_integer)
    name_by_id = dict(zip(listed_ids, categories.convert_column("name", _parse_name), strict=True))
    data = Labels(
        boxes=to_corners(xywh) if quads is None else enclose_quads(quads),
        _exact_boxes=xywh if quads is None else None,
        quads=quads,
        labels=labels[order],
        image_index=image_index[order],
        image_sizes=context.resolve_image_sizes(names, paths, sizes if images.rows else None),
        image_names=names,
        image_paths=paths,
        image_ids=image_ids,
        class_names=[name_by_id.get(category_id) or category_id for category_id in category_ids],
        category_ids=category_ids,
        crowd=np.array(annotations.convert_column("iscrowd", text.parse_flag), bool)[order],
        areas=np.where(np.isnan(areas), np.maximum(xywh[:, 2:], 0).prod(axis=1), areas),
        scores=None if np.isnan(scores).all() else scores,
    )
    check_not_corners(path, data, xywh, "[x, y, width, height]")
    return data


def _list_image_roots(path: Path, context: ReadContext) -> list[Path]:
    roots = [*context.list_image_directories(path.parent), path.parent / "images"]
    if path.parent.name in LABEL_DIRECTORIES:
        roots.append(path.parent.parent)
    split = path.stem.rpartition("_")[2]  # the images of instances_val2017.json are in val2017/
    return [directory for root in roots for directory in (root / split, root)]


def _parse_name(value: Any) -> str:
    return "" if value is None else str(value).strip()
