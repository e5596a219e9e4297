"""`read_labels`: detects the format at a path, and calls that format's reader."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from anchorcore import _checks as check
from anchorcore.files import dataset_config, discovery, formats, text
from anchorcore.files.coco import read_coco, read_coco_splits
from anchorcore.files.context import ReadContext
from anchorcore.files.dataset_config import SPLIT_NAMES, DatasetConfig
from anchorcore.files.discovery import DirectoryTree, Entry
from anchorcore.files.dota import read_dota
from anchorcore.files.errors import InputError, SkippedWarning
from anchorcore.files.image_paths import (
    IMAGE_DIRECTORIES,
    LABEL_DIRECTORIES,
    is_image_name,
    list_directory,
)
from anchorcore.files.image_sizes import UNKNOWN_SIZE, Size
from anchorcore.files.labels import Labels
from anchorcore.files.lists import read_list
from anchorcore.files.voc import read_voc
from anchorcore.files.writing import PathLike
from anchorcore.files.yolo import read_yolo

type Format = Literal["coco", "voc", "yolo", "list", "dota"]

# The format-specific options that each format accepts.
_FORMAT_OPTIONS = {
    "coco": (),
    "voc": ("class_names", "split", "voc_shift"),
    "yolo": ("class_names", "split", "confidence", "keypoints", "track_ids"),
    "list": ("class_names",),
    "dota": ("class_names", "split"),
}
_HINT_BY_SUFFIX = {
    **dict.fromkeys([".zip", ".tar", ".gz", ".7z"], "unpack it, and pass the directory"),
    **dict.fromkeys([".xlsx", ".tfrecord", ".cache"], "export the labels in one of those"),
}


def read_labels(
    path: PathLike,
    *,
    format: Format | None = None,
    images: PathLike | None = None,
    image_sizes: int
    | Sequence[int]
    | Mapping[str, Sequence[int]]
    | Labels
    | PathLike
    | None = None,
    class_names: Sequence[str] | PathLike | None = None,
    split: str | None = None,
    confidence: Literal["last", "second"] | None = None,
    keypoints: bool | None = None,
    track_ids: bool | None = None,
    voc_shift: bool = False,
    encoding: str = "utf-8",
    progress: Callable[[int, int], object] | None = None,
) -> Labels:
    """Read a dataset's labels: COCO, Pascal VOC, YOLO, DOTA, or a list with a line per image.

    Coordinates stay as written, in pixels. Images without objects are kept. Skipped items
    are counted in `Labels.skipped`, with a `SkippedWarning`.

    Args:
        path: A label file, a directory of them, or a YOLO ``data.yaml`` or ``obj.data``.
        format: Needed only where a directory holds several formats.
        images: The image directory, if it is not in a standard location.
        image_sizes: For images whose size is in neither the labels nor an image file: one
            ``(height, width)`` for all, a mapping from image names to sizes, or labels of the same
            images that have sizes, as `Labels` or a path. YOLO labels require sizes.
        class_names: The names in index order, or a file with one on each line.
        split: A split of a ``data.yaml`` or of VOC's ``ImageSets/Main``, or a subdirectory such as
            ``train``. By default, all.
        confidence: The column of YOLO rows that holds a confidence, if they have one. By default
            the last, unless the dataset as a whole fits only the second, which is an error.
        keypoints: Whether long YOLO rows are boxes followed by keypoints, or polygons. By default
            a ``data.yaml`` tells. Without one they are polygons, but an error if they look like
            keypoints.
        track_ids: Whether YOLO rows end with a track id, which is dropped. By default they do not,
            but it is an error if they look as if they do.
        voc_shift: Treat VOC coordinates as 1-based, and subtract 1 from ``xmin`` and ``ymin``.
        encoding: The encoding of all text files, such as ``"gbk"`` or ``"cp1252"``.
        progress: Called with the completed and total file counts, for labels and then for images.

    Raises:
        InputError: The labels cannot be read. The message names the file, the line and the cause.

    Examples:
        >>> file = getfixture("tmp_path") / "street.txt"
        >>> _ = file.write_text("1 0.5 0.5 0.2 0.4")
        >>> data = ac.read_labels(file, image_sizes=(100, 200))
        >>> data.boxes, data.labels
        (array([[ 80.,  30., 120.,  70.]], dtype=float32), array([1]))
    """
    check.get_option("format", format, dict.fromkeys([None, *_FORMAT_OPTIONS]))
    context = create_context(confidence, keypoints, track_ids, encoding, progress)
    context.split, context.voc_shift = split, voc_shift
    if images is not None:
        context.images = resolve_existing_path(images)
        if not context.images.is_dir():
            raise InputError(f"images must be a directory, got {images}", "images")
    if isinstance(class_names, str | os.PathLike):
        context.class_names = context.read_class_names(resolve_existing_path(class_names))
    elif class_names is not None:
        context.class_names = [str(name) for name in class_names]

    with text.translate_memory_error(path):
        context.image_sizes = _parse_image_sizes(image_sizes, context)
        data = _read_path(resolve_existing_path(path), format, context)
    skipped = "; ".join(context.format_skipped())
    if not data.num_images:
        raise InputError(f"found no images in {path}{skipped and ': '}{skipped}")
    if skipped:
        warnings.warn(skipped, SkippedWarning, stacklevel=2)
    return data


def create_context(
    confidence: str | None,
    keypoints: bool | None,
    track_ids: bool | None,
    encoding: str,
    progress: Callable[[int, int], object] | None,
) -> ReadContext:
    """Validate the options that `read_labels` and `read_detections` share."""
    check.get_option("confidence", confidence, dict.fromkeys([None, "last", "second"]))
    check.get_option("keypoints", keypoints, dict.fromkeys([None, True, False]))
    check.get_option("track_ids", track_ids, dict.fromkeys([None, True, False]))
    return ReadContext(
        confidence=confidence,
        keypoints=keypoints,
        track_ids=False if track_ids is None and keypoints is False else track_ids,
        encoding=text.validate_encoding(encoding),
        progress=progress,
    )


def resolve_existing_path(path: PathLike) -> Path:
    """Return `path` as an absolute path, which must exist."""
    # Symbolic links are not resolved, since a linked "labels" has its "images" beside the link.
    absolute = os.path.abspath(os.path.expanduser(path))  # noqa: PTH100, PTH111
    if not os.path.exists(absolute):  # noqa: PTH110
        raise InputError(f"there is no file or directory {path}")
    return Path(absolute)


def _parse_image_sizes(value: Any, context: ReadContext) -> Size | dict[str, Size]:
    def parse_size(name: str, size: Any) -> Size:
        height, width = (
            check.validate_number(name, x, 1, text.MAX_NUMBER)
            for x in check.validate_size(name, size)
        )
        return round(height), round(width)

    if isinstance(value, str | os.PathLike):
        value = _read_path(
            resolve_existing_path(value), None, ReadContext(encoding=context.encoding)
        )
    if isinstance(value, Labels):
        context.sources += value.sources
        sizes: dict[str, Size] = {}
        for name, (height, width) in zip(
            value.image_names, value.image_sizes.tolist(), strict=True
        ):
            if sizes.setdefault(name, (height, width)) != (height, width):
                sizes[name] = UNKNOWN_SIZE  # images of different sizes share the name
        return sizes
    if isinstance(value, Mapping):
        return {str(key): parse_size(f"image_sizes[{key!r}]", size) for key, size in value.items()}
    return UNKNOWN_SIZE if value is None else parse_size("image_sizes", value)


def _read_path(path: Path, format: str | None, context: ReadContext) -> Labels:
    if path.is_dir():
        return _read_directory(path, format, context)
    suffix = path.suffix.lower()
    if suffix in dataset_config.SUFFIXES:
        return _read_config(DatasetConfig(path, context), format, context)
    if format is None and (is_image_name(path.name) or suffix in _HINT_BY_SUFFIX):
        hint = _HINT_BY_SUFFIX.get(suffix, "pass its labels, or the dataset's directory")
        raise InputError(f"{path} is not in COCO, VOC, YOLO, DOTA or list format: {hint}")
    if format is None and path.is_file() and not path.stat().st_size:
        hint = '; for one image without objects, pass format="yolo"' if suffix == ".txt" else ""
        raise InputError(f"{path} is empty{hint}", "format" if hint else None)
    format = format or {".json": "coco", ".xml": "voc"}.get(suffix)
    if format is None:
        format = formats.detect_text_format(path, context.encoding)
        if format not in (*_FORMAT_OPTIONS, "paths"):
            formats.check_supported([path], context.encoding)
    if format == "paths":  # darknet's train.txt
        entries = discovery.pair_listed_images(path, [path.parent], context)
        if not any(entry.label_path for entry in entries):
            raise InputError(
                f"{path} lists images without boxes, and none of their label files was found; "
                'if they have no objects, pass format="list"',
                "format",
            )
        return _read_text_files(entries, None, path.parent, context)
    if format in ("coco", "voc", "list"):
        _check_options(format, context)
    if format == "coco":
        return read_coco(path, context)
    if format == "voc":
        return read_voc([path], context)
    if format == "list":
        _read_default_class_names([path.parent], context)
        return read_list(path, context)
    entries = discovery.pair_label_files([path], context)
    return _read_text_files(entries, format, path.parent, context)


def _read_directory(directory: Path, format: str | None, context: ReadContext) -> Labels:
    encoding, may_be_per_image_text = context.encoding, format in (None, "yolo", "dota")
    if may_be_per_image_text and (config := DatasetConfig.find_in_directory(directory, context)):
        return _read_config(config, format, context)
    if context.split is not None and not (directory / "ImageSets").is_dir():
        children = [name for name in list_directory(directory) if (directory / name).is_dir()]
        if split := context.resolve_split(children):
            context.split, context.splits = None, [split]
            return _read_directory(directory / split, format, context)
    tree = discovery.scan_directory(directory)
    if not tree.txt and not tree.xml and (mirror := discovery.find_label_directory(directory)):
        tree = tree._replace(txt=discovery.scan_directory(mirror).txt)  # an image directory
    if format is None:
        text_format = formats.detect_per_image_format(tree.txt, encoding)
        if tree.xml and text_format:
            choices = " or ".join(f'format="{name}"' for name in sorted(["voc", text_format]))
            raise InputError(f"{directory} holds labels in two formats: choose {choices}", "format")
        format = "voc" if tree.xml else text_format
    if format == "voc" and tree.xml:
        _check_options(format, context)
        return read_voc(tree.xml, context)
    if data := _read_dataset_files(directory, tree, format, context):
        return data
    if may_be_per_image_text and tree.txt:
        entries = discovery.pair_directory(tree.txt, context)
        return _read_text_files(entries, format, directory, context)
    raise InputError(f"found no {format or 'COCO, VOC, YOLO, DOTA or list'} labels in {directory}")


def _read_dataset_files(
    directory: Path, tree: DirectoryTree, format: str | None, context: ReadContext
) -> Labels | None:
    """Read the COCO or list files of `tree`, each of which holds a whole dataset or split."""
    paths = list(tree.json) if format in (None, "coco") else []
    by_split = {path.parent.name: path for path in paths if path.parent.parent == directory}
    if paths and len(by_split) == len(paths) and set(by_split) <= set(SPLIT_NAMES):  # Roboflow
        if context.split is not None:
            message = f"{directory} has no split {context.split!r}, only {list(by_split)}"
            raise InputError(message, "split")
        _check_options("coco", context)
        if len(paths) > 1:
            return read_coco_splits({x: by_split[x] for x in SPLIT_NAMES if x in by_split}, context)
        context.splits += by_split
    if format in (None, "list"):
        paths += [x for x in tree.txt if formats.detect_text_format(x, context.encoding) == "list"]
    if len(paths) > 1:
        formats.check_not_labelme(paths[0])
        names = ", ".join(str(path.relative_to(directory)) for path in paths[:4])
        raise InputError(
            f"{directory} holds {len(paths)} JSON or list files: pass one, as in {names}"
        )
    return _read_path(paths[0], format, context) if paths else None


def _read_config(config: DatasetConfig, format: str | None, context: ReadContext) -> Labels:
    if format not in (None, "yolo", "dota"):
        raise InputError(f"{config.path} describes YOLO or DOTA labels, not {format}", "format")
    return _read_text_files(config.list_entries(), format, config, context)


def _read_text_files(
    entries: Sequence[Entry], format: str | None, origin: Path | DatasetConfig, context: ReadContext
) -> Labels:
    """Read a text file per image. `origin` is the config or the directory that listed them."""
    label_paths = [entry.label_path for entry in entries if entry.label_path]
    format = format or formats.detect_per_image_format(label_paths, context.encoding)
    if format is None:
        formats.check_supported(label_paths, context.encoding)
    _check_options(format or "yolo", context)
    config: DatasetConfig | None
    if isinstance(origin, DatasetConfig):
        config, directories = origin, [origin.path.parent]
    elif context.split is not None:
        raise InputError(
            f"split needs a data.yaml: pass that, or the split's directory in {origin}", "split"
        )
    else:
        directories = _list_dataset_directories(origin)
        configs = (DatasetConfig.find_in_directory(x, context) for x in directories)
        config = next(filter(None, configs), None)
    if format == "dota":
        return read_dota(entries, context)
    if context.class_names is None and config:
        context.class_names = config.get_class_names()
    _read_default_class_names([*(path.parent for path in label_paths[:1]), *directories], context)
    keypoint_values = 0
    if config and context.keypoints is not False:
        keypoint_values = config.count_keypoint_values()
        context.keypoints = context.keypoints or keypoint_values > 0
    return read_yolo(entries, context, keypoint_values)


def _read_default_class_names(directories: Sequence[Path], context: ReadContext) -> None:
    if context.class_names is None and (path := discovery.find_class_names_file(directories)):
        context.class_names = context.read_class_names(path)


def _list_dataset_directories(directory: Path) -> list[Path]:
    """Return `directory` and the parents that belong to the same dataset in standard layouts."""
    inner_names = (*LABEL_DIRECTORIES, *IMAGE_DIRECTORIES, "train", "val", "valid", "test")
    directories = [directory]
    while (
        directories[-1].parent.name in LABEL_DIRECTORIES
        or directories[-1].name in inner_names
        or directories[-1].name.startswith("obj")
    ):
        directories.append(directories[-1].parent)
    return directories


def _check_options(format: str, context: ReadContext) -> None:
    for option in ("class_names", "split", "confidence", "keypoints", "track_ids", "voc_shift"):
        if getattr(context, option) and option not in _FORMAT_OPTIONS[format]:
            raise InputError(f"{option} does not apply to labels in {format} format", option)
