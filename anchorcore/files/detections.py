"""Detection files, in the image and class numbering of their ground truth."""

import json
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from anchorcore.files import discovery, text, yolo
from anchorcore.files.coco_table import normalize_image_id, parse_integer
from anchorcore.files.context import ReadContext, check_not_corners
from anchorcore.files.datasets import create_context, resolve_existing_path
from anchorcore.files.discovery import Entry
from anchorcore.files.errors import InputError, SkippedWarning
from anchorcore.files.formats import RESULT_FILE_PREFIX
from anchorcore.files.image_paths import list_directory, match_names
from anchorcore.files.labels import Labels, to_corners
from anchorcore.files.quads import enclose_quads
from anchorcore.files.writing import PathLike, write_text
from anchorcore_backends.arrays import Array

if TYPE_CHECKING:
    from anchorcore.files.coco_results import ResultColumns

#: Per-detection fields of `Labels`, in file order.
type _Columns = dict[str, Array]


def read_detections(
    path: PathLike,
    *,
    ground_truth: Labels,
    category_ids: Sequence[int] | None = None,
    confidence: Literal["last", "second"] | None = None,
    keypoints: bool | None = None,
    track_ids: bool | None = None,
    encoding: str = "utf-8",
    progress: Callable[[int, int], object] | None = None,
) -> Labels:
    """Read a detector's results, with the images and classes numbered as in `ground_truth`.

    The result has all images of `ground_truth`, including those without detections. Detections
    are ordered by image, and within an image as in the files.

    Args:
        path: A COCO results file; YOLO rows with a confidence, in a file per image; or DOTA or
            VOC result files such as ``Task1_plane.txt``, one per class. For text files, their
            directory or one file.
        ground_truth: The labels of the same dataset.
        category_ids: For COCO results, the ``category_id`` of each class. By default those of
            `ground_truth`.
        confidence: For YOLO rows, as in `read_labels`.
        keypoints: For YOLO rows, as in `read_labels`.
        track_ids: For YOLO rows, as in `read_labels`.
        encoding: As in `read_labels`.
        progress: Called with the completed and total counts of text files.

    Raises:
        InputError: A file cannot be read, or has an image or a class that `ground_truth` lacks.

    Examples:
        >>> truth = ac.Labels(
        ...     boxes=[[0, 0, 9, 9]], labels=[0], image_index=[1], image_sizes=[[48, 64]] * 2,
        ...     image_ids=[17, 42], category_ids=[3],
        ... )
        >>> file = getfixture("tmp_path") / "results.json"
        >>> row = '{"image_id": 42, "category_id": 3, "bbox": [1, 1, 8, 8], "score": 0.5}'
        >>> _ = file.write_text(f"[{row}]")
        >>> detections = ac.read_detections(file, ground_truth=truth)
        >>> detections.image_index, detections.labels, detections.boxes
        (array([1]), array([0]), array([[1., 1., 9., 9.]], dtype=float32))
    """
    _check_is_labels("ground_truth", ground_truth)
    context = create_context(confidence, keypoints, track_ids, encoding, progress)
    context.requires_scores = True
    path = resolve_existing_path(path)
    with text.translate_memory_error(path):
        paths = _list_result_files(path)
        is_coco = bool(paths) and paths[0].suffix.lower() == ".json"
        if category_ids is not None and not is_coco:
            raise InputError("category_ids does not apply to text files", "category_ids")
        if is_coco:
            columns = _read_coco_results(paths[0], ground_truth, category_ids, context)
        elif _are_per_class_files(paths, ground_truth):
            columns = _read_per_class_files(paths, ground_truth, context)
        else:
            columns = _read_yolo_results(paths, ground_truth, context)
        data = _create_labels(columns, ground_truth, context)
    if is_coco:
        check_not_corners(path, data, columns["_exact_boxes"], "[x, y, width, height]")
    if context.skipped:
        warnings.warn("; ".join(context.format_skipped()), SkippedWarning, stacklevel=2)
    return data


def write_detections(path: PathLike, detections: Labels, *, ground_truth: Labels) -> None:
    """Write `detections` atomically as COCO results, with the ids of `ground_truth`.

    Oriented detections also get a ``poly`` with their eight coordinates. No source file of
    `ground_truth` is ever replaced.

    Args:
        path: The JSON file.
        detections: `Labels` with scores, numbered like `ground_truth`.
        ground_truth: Supplies the image and category ids.

    Examples:
        >>> fields = {"labels": [0], "image_index": [0], "image_sizes": [[48, 64]]}
        >>> truth = ac.Labels(boxes=[[0, 0, 9, 9]], **fields, image_ids=[42], category_ids=[3])
        >>> detections = ac.Labels(boxes=[[1, 1, 9, 9]], **fields, scores=[0.5])
        >>> file = getfixture("tmp_path") / "results.json"
        >>> ac.write_detections(file, detections, ground_truth=truth)
        >>> print(file.read_text())
        [{"image_id": 42, "category_id": 3, "bbox": [1.0, 1.0, 8.0, 8.0], "score": 0.5}]
    """
    _check_is_labels("detections", detections)
    _check_is_labels("ground_truth", ground_truth)
    if not detections.has_same_numbering(ground_truth):
        raise ValueError(
            "detections must have the images and classes of ground_truth in the same order, got "
            f"{detections} and {ground_truth}: read them with read_detections"
        )
    if (max_label := detections.labels.max(initial=-1)) >= len(ground_truth.class_names):
        class_count = len(ground_truth.class_names)
        raise ValueError(f"detections.labels must be below {class_count}, got {max_label}")
    boxes, scores = detections.exact_boxes, detections.exact_scores
    if scores is None:
        if len(boxes):
            raise ValueError("detections must have scores, got None")
        scores = np.zeros(0)
    columns = {"bbox": boxes, "score": scores}
    if detections.quads is not None:
        columns["poly"] = detections.quads.reshape(-1, 8)
    for name, values in columns.items():
        if len(invalid := np.argwhere(~np.isfinite(values))):
            row = invalid[0, 0]
            raise ValueError(f"detections must be finite, got {name} {values[row]} in row {row}")
    fields = {
        "image_id": [ground_truth.image_ids[i] for i in detections.image_index.tolist()],
        "category_id": ground_truth.category_ids[detections.labels].tolist(),
        **{name: values.tolist() for name, values in columns.items()},
    }
    rows = [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
    write_text(path, json.dumps(rows) + "\n", inputs=ground_truth.sources)


def _check_is_labels(name: str, value: object) -> None:
    if not isinstance(value, Labels):
        raise TypeError(f"{name} must be Labels, as read_labels returns, got {value!r:.60}")


def _list_result_files(path: Path) -> list[Path]:
    """Return one JSON file, or text files. An empty directory means no detections."""
    if not path.is_dir():
        return [path]
    tree = discovery.scan_directory(path)
    if tree.txt or not list_directory(path):
        return tree.txt
    if len(tree.json) != 1:
        raise InputError(
            f"{path} must hold text files of detections or one JSON file, got {len(tree.json)} "
            "JSON files"
        )
    return tree.json


def _create_labels(columns: _Columns, ground_truth: Labels, context: ReadContext) -> Labels:
    image_index = columns["image_index"]
    if (image_index[1:] < image_index[:-1]).any():
        # NumPy uses a radix sort for keys of at most 16 bits.
        keys = image_index.astype(np.min_scalar_type(ground_truth.num_images))
        order = np.argsort(keys, kind="stable")
        columns = {
            name: None if values is None else values.take(order, axis=0)
            for name, values in columns.items()
        }
    if not len(image_index):
        context.notes.append("there are no detections")
    elif 0 < columns["boxes"].max() <= 1 < ground_truth.boxes.max(initial=0) / 2:
        raise InputError(
            f"{context.sources[0]}: coordinates must be in pixels, but none is above 1: multiply "
            "fractions by the image's width and height"
        )
    return Labels(
        **columns,
        image_sizes=ground_truth.image_sizes,
        image_names=ground_truth.image_names,
        image_paths=ground_truth.image_paths,
        image_ids=ground_truth.image_ids,
        class_names=ground_truth.class_names,
        category_ids=ground_truth.category_ids,
        skipped=dict(context.skipped),
        notes=(*context.format_skipped(), *context.notes),
        splits=ground_truth.splits,
        sources=tuple(context.sources),
    )


def _read_coco_results(
    path: Path, ground_truth: Labels, category_ids: Sequence[int] | None, context: ReadContext
) -> _Columns:
    from anchorcore.files.coco_results import read_results

    results = read_results(path, context)
    return {
        "boxes": to_corners(results.xywh)
        if results.quads is None
        else enclose_quads(results.quads),
        "_exact_boxes": results.xywh,
        "areas": np.maximum(results.xywh[:, 2], 0) * np.maximum(results.xywh[:, 3], 0)
        if results.quads is None
        else None,
        "quads": results.quads,
        "scores": results.scores,
        "image_index": _index_image_ids(path, results, ground_truth),
        "labels": _index_category_ids(path, results, ground_truth, category_ids),
    }


def _index_image_ids(path: Path, results: "ResultColumns", ground_truth: Labels) -> Array:
    """Look up each image by its id or, for a string that is no id, by its name."""
    image_ids, truth_ids = results.distinct_image_ids, ground_truth.image_ids
    index_by_id = {normalize_image_id(image_id): i for i, image_id in enumerate(truth_ids)}
    if names := [x for x in image_ids if isinstance(x, str) and x not in index_by_id]:
        matches = match_names(names, ground_truth.image_names, [False] * len(names))
        index_by_id.update(zip(names, matches, strict=True))
    indices = np.array([index_by_id.get(x, -1) for x in image_ids], np.int64)
    image_index = indices[results.image_id_index]
    if len(rows := np.flatnonzero(image_index < 0)):
        raise InputError(
            f"{path}, entry {rows[0]}: image_id {image_ids[results.image_id_index[rows[0]]]!r:.60} "
            f"is not in the ground truth, whose ids start {list(truth_ids[:3])!r:.100}; "
            f"{len(rows):,} of {len(image_index):,} detections have an unknown image"
        )
    return image_index


def _index_category_ids(
    path: Path, results: "ResultColumns", ground_truth: Labels, category_ids: Sequence[int] | None
) -> Array:
    ids, class_count = ground_truth.category_ids, len(ground_truth.class_names)
    if category_ids is not None:
        ids = np.array(list(map(parse_integer, category_ids)), np.int64)
        if len(ids) != class_count or len(set(ids.tolist())) != class_count:
            expected = f"{class_count} distinct ids, one per class"
            message = f"category_ids must hold {expected}, got {ids.tolist()!r:.60}"
            raise InputError(message, "category_ids")
    elif results.has_file_names and 0 in ids and results.category_ids.min() > 0:
        raise InputError(
            f"{path} looks like ultralytics' output, which numbers classes from 1, but the ground "
            "truth numbers them from 0: pass each class's id in the file as category_ids=",
            "category_ids",
        )
    labels = _find_indices(ids, results.category_ids)
    if len(rows := np.flatnonzero(labels < 0)):
        raise InputError(
            f"{path}, entry {rows[0]}: category_id {results.category_ids[rows[0]]} is not in the "
            f"ground truth, whose ids are {ids.tolist()!r:.60}; if the detector numbers classes "
            "differently, pass each class's id in the file as category_ids=",
            "category_ids",
        )
    return labels


def _find_indices(keys: Array, queries: Array) -> Array:
    """Return the index in `keys` of each query, or -1."""
    if not len(keys):
        return np.full(len(queries), -1)
    if keys.min() >= 0 and keys.max() < text.MAX_CLASSES:  # a lookup table is ten times faster
        table = np.full(keys.max() + 1, -1)
        table[keys] = np.arange(len(keys))
        indices = table.take(queries, mode="clip")
    else:
        order = np.argsort(keys)
        indices = order.take(np.searchsorted(keys[order], queries), mode="clip")
    return np.where(keys[indices] == queries, indices, -1)


def _index_image_names(names: Sequence[str], paths: Sequence[Any], ground_truth: Labels) -> Array:
    """Look up images by their stems. `paths` holds the file in which each name occurs."""
    indices = match_names(names, ground_truth.image_names, [True] * len(names))
    if unknown := [i for i, index in enumerate(indices) if index < 0]:
        raise InputError(
            f"{paths[unknown[0]]}: the name {names[unknown[0]]!r:.60} does not identify one image "
            f"of the ground truth, whose names start {list(ground_truth.image_names[:3])!r:.100}; "
            f"{len(unknown):,} of {len(names):,} names are unknown or ambiguous"
        )
    return np.array(indices, np.int64)


def _read_yolo_results(
    paths: Sequence[Path], ground_truth: Labels, context: ReadContext
) -> _Columns:
    entries, row_counts, rows = yolo.parse_files([Entry(path, None) for path in paths], context)
    label_paths = [entry.label_path for entry in entries]
    names = [str(path).removesuffix(path.suffix) for path in filter(None, label_paths)]
    image_index = np.repeat(_index_image_names(names, label_paths, ground_truth), row_counts)
    file_index = np.repeat(np.arange(len(entries)), row_counts)
    sizes = ground_truth.image_sizes[image_index]
    columns = yolo.scale_rows(rows, sizes)
    scores = np.full(len(rows), np.nan) if columns["scores"] is None else columns["scores"]
    class_count = len(ground_truth.class_names)
    for is_invalid, cause in (
        (sizes.min(axis=1) <= 0, "the ground truth has no size for this image to scale rows by"),
        (np.isnan(scores), "expected a confidence after the coordinates"),
        (columns["labels"] >= class_count, "class {} is not in the ground truth, which has {}"),
    ):
        for row in np.flatnonzero(is_invalid)[:1]:
            message = cause.format(columns["labels"][row], f"classes 0 to {class_count - 1}")
            raise InputError(f"{label_paths[file_index[row]]}: {message}")
    return {**columns, "scores": scores, "image_index": image_index}


def _are_per_class_files(paths: Sequence[Path], ground_truth: Labels) -> bool:
    """Return whether the files are named after classes, as DOTA's and VOC's are, not images."""
    stems = [path.stem for path in paths]
    class_keys = set(map(_normalize_class_name, ground_truth.class_names))
    if not any(
        RESULT_FILE_PREFIX.match(x) or _normalize_class_name(x) in class_keys for x in stems
    ):
        return False
    return max(match_names(stems, ground_truth.image_names, [True] * len(stems))) < 0


def _normalize_class_name(name: str) -> str:
    return name.replace(" ", "-")


def _read_per_class_files(
    paths: Sequence[Path], ground_truth: Labels, context: ReadContext
) -> _Columns:
    """Read rows ``image score x1 y1 ... x4 y4`` or ``image score xmin ymin xmax ymax``."""
    value_counts: set[int] = set()

    def parse_row(line: str) -> tuple[str, list[float]]:
        fields = line.split()
        value_count = 9 if len(fields) >= 10 else 5
        value_counts.add(value_count)
        if len(fields) <= value_count or len(value_counts) > 1:
            raise InputError(
                "expected an image name, a score and either 4 or 8 coordinates in all rows, "
                f"got {line!r:.80}"
            )
        return " ".join(fields[:-value_count]), text.parse_numbers(fields[-value_count:])

    class_index = {_normalize_class_name(x): i for i, x in enumerate(ground_truth.class_names)}
    path_by_label: dict[int, Path] = {}
    path_by_name: dict[str, Path] = {}
    names, values, labels = [], [], []
    for path in context.track_progress(paths):
        prefix = RESULT_FILE_PREFIX.match(path.stem)
        class_name = path.stem[prefix.end() if prefix else 0 :]
        if not (rows := text.parse_lines(path, context.read_lines(path), parse_row)):
            continue
        if (label := class_index.get(_normalize_class_name(class_name))) is None:
            raise InputError(
                f"{path}: the class {class_name!r} is not in the ground truth, whose classes are "
                f"{list(ground_truth.class_names)!r:.200}"
            )
        if path_by_label.setdefault(label, path) != path:
            raise InputError(f"{path} and {path_by_label[label]} hold the same class: remove one")
        for name, row_values in rows:
            path_by_name.setdefault(name, path)
            names.append(name)
            values += row_values
        labels += [label] * len(rows)
    indices = _index_image_names(list(path_by_name), list(path_by_name.values()), ground_truth)
    index_by_name = dict(zip(path_by_name, indices.tolist(), strict=True))
    table = np.reshape(values, (-1, min(value_counts, default=9)))
    scores, coordinates = table[:, 0], table[:, 1:]
    quads = coordinates.reshape(-1, 4, 2) if coordinates.shape[1] == 8 else None
    return {
        "boxes": coordinates if quads is None else enclose_quads(quads),
        "quads": quads,
        "scores": scores,
        "labels": np.array(labels, np.int64),
        "image_index": np.array([index_by_name[name] for name in names], np.int64),
    }
