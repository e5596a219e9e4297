"""Pascal VOC: one XML file per image."""

import contextlib
import functools
import math
import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from xml.etree import ElementTree
from xml.etree.ElementTree import Element
from xml.parsers import expat

import numpy as np

from anchorcore.files import text
from anchorcore.files.context import ReadContext
from anchorcore.files.discovery import find_images
from anchorcore.files.errors import InputError, create_unsupported_error
from anchorcore.files.image_paths import split_path, strip_image_suffix
from anchorcore.files.labels import Labels
from anchorcore.files.quads import enclose_quads, rotate_boxes

_CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
_ROTATED_TAGS = ("cx", "cy", "w", "h", "angle")
_PRESENCE_FLAG = re.compile(r"\s+(-1|0|1)$")  # the second column of a per-class split list


def read_voc(paths: Sequence[Path], context: ReadContext) -> Labels:
    """Read XML files, each of which describes one image."""
    if context.split is not None:
        paths = _select_split(paths, context.split, context)
    label_paths: list[Path] = []
    declared_names, declared_sizes, image_index = [], [], []
    object_names, boxes, angles, difficult = [], [], [], []
    cvat_path = None
    for path in context.track_progress(paths):
        document = _Document(context.add_source(path), context.encoding)
        root = document.root
        if root.tag != "annotation":
            context.add_skipped("XML files whose root is not <annotation>", path)
            if root.tag == "annotations" and {"image", "track"} & {child.tag for child in root}:
                cvat_path = cvat_path or path
            continue
        for element in root.findall("object"):
            if parts := element.findall("part"):
                context.add_skipped("parts of objects", path, len(parts))
            if (geometry := document.parse_geometry(element, context.voc_shift)) is None:
                context.add_skipped("objects without a <bndbox>", path)
                continue
            boxes.append(geometry[0])
            angles.append(geometry[1])
            object_names.append(document.parse_child(element, "name", _parse_name))
            difficult.append(document.parse_child(element, "difficult", text.parse_flag))
            image_index.append(len(label_paths))
        size = root.find("size")
        declared_sizes += [
            0 if size is None else document.parse_child(size, tag, _parse_side)
            for tag in ("height", "width")
        ]
        declared_names.append(split_path(document.parse_child(root, "filename", str))[1])
        label_paths.append(path)
    if cvat_path and not label_paths:
        raise create_unsupported_error(cvat_path, "CVAT XML")
    names, image_paths = _resolve_images(label_paths, declared_names, context)
    labels, class_names = context.encode_classes(object_names)
    corners, quads = np.reshape(boxes, (-1, 4)), None
    if any(angle is not None for angle in angles):
        quads = rotate_boxes(corners, [angle or 0.0 for angle in angles])
    data = Labels(
        boxes=corners if quads is None else enclose_quads(quads),
        quads=quads,
        labels=labels,
        image_index=image_index,
        image_sizes=context.resolve_image_sizes(names, image_paths, declared_sizes),
        image_names=names,
        image_paths=image_paths,
        class_names=class_names,
        difficult=difficult,
    )
    return context.finalize_labels(data)


def _resolve_images(
    label_paths: Sequence[Path], declared_names: Sequence[str], context: ReadContext
) -> tuple[list[str], list[Path | None]]:
    """Return each XML file's image name and image path.

    ``<filename>`` is stale after a rename, so it counts only if no image has the XML file's stem,
    and no other XML file has that image.
    """
    finder, declared_counts = context.image_finder, Counter(declared_names)
    images_by_stem = find_images(label_paths, context)
    paired = {path for paths in images_by_stem for path in paths}

    @functools.cache
    def list_directories(parent: str) -> list[Path]:
        return finder.filter_directories(context.list_image_directories(Path(parent)))

    names, image_paths = [], []
    for label_path, name, paths in zip(label_paths, declared_names, images_by_stem, strict=True):
        path = next((path for path in paths if path.name == name), paths[0] if paths else None)
        if path is None and declared_counts[name] == 1:
            path = finder.find_by_name(name, list_directories(os.path.dirname(label_path)))  # noqa: PTH120
            path, name = (None, "") if path in paired else (path, name)
        image_paths.append(path)
        names.append(path.name if path else name)
    counts = Counter(names)
    pairs = zip(names, label_paths, strict=True)
    return [name if name and counts[name] == 1 else path.stem for name, path in pairs], image_paths


def _select_split(paths: Sequence[Path], split: str, context: ReadContext) -> list[Path]:
    """Return the `paths` that each ``ImageSets/Main/<split>.txt`` lists."""
    by_directory: dict[Path, dict[str, Path]] = {}
    for path in paths:
        by_directory.setdefault(path.parent, {})[path.stem] = path
    list_paths = {x: x.parent / "ImageSets" / "Main" / f"{split}.txt" for x in by_directory}
    if not any(path.is_file() for path in list_paths.values()):
        expected = next(iter(list_paths.values()))
        raise InputError(f"split {split!r} needs the file {expected}", "split")
    context.splits.append(split)
    selected = []
    for directory, list_path in list_paths.items():
        if not list_path.is_file():
            context.add_skipped("directories that lack the split", directory)
            continue
        by_stem = by_directory[directory]
        for line in text.parse_lines(list_path, context.read_lines(list_path), str):
            name = line if line in by_stem else _PRESENCE_FLAG.sub("", line)
            if label_path := by_stem.get(name) or by_stem.get(strip_image_suffix(name)):
                selected.append(label_path)
            else:
                location = f"{name!r:.60} in {list_path}"
                context.add_skipped("listed images without an XML file", location)
    return selected


def _parse_name(value: str) -> str:
    if not value:
        raise InputError("the class is missing")
    return value


def _parse_number(value: str) -> float:
    # Some tools write decimal commas. Three digits after a comma may be thousands, so they fail.
    integer_part, comma, decimals = value.partition(",")
    is_decimal_comma = comma and len(decimals) != 3
    return text.parse_numbers([f"{integer_part}.{decimals}" if is_decimal_comma else value])[0]


def _parse_side(value: str) -> float:
    return _parse_number(value) if value else 0


class _Document:
    """One parsed file. Line numbers are computed only for errors, since they slow parsing."""

    def __init__(self, path: Path, encoding: str) -> None:
        content = text.read_bytes(path, "XML")
        self.path = path
        # Expat follows the XML declaration for bytes, and ignores it for text.
        self.source = content if encoding == "utf-8" else text.decode_text(path, content, encoding)
        try:
            self._check_prolog()
            self.root = ElementTree.fromstring(self.source)
        except (expat.ExpatError, ElementTree.ParseError) as error:
            text.decode_text(path, content, encoding)  # raises if the encoding is the cause
            line = error.lineno if isinstance(error, expat.ExpatError) else error.position[0]
            raise InputError(
                f"{path}, line {line}: this is not valid XML: {expat.ErrorString(error.code)}; "
                "check the tags, and write & as &amp;"
            ) from None
        except InputError:
            raise
        except (ValueError, LookupError):
            raise InputError(
                f"{path}: the encoding in its XML declaration is not applied automatically; save "
                'the file as UTF-8, or pass that encoding, such as encoding="gbk"',
                "encoding",
            ) from None

    def parse_child[T](self, parent: Element, tag: str, convert: Callable[[str], T]) -> T:
        """Convert the text of a child element, which is empty if the child is missing."""
        try:
            return convert(parent.findtext(tag, "").strip())
        except InputError as error:
            line = self._find_line(parent if (child := parent.find(tag)) is None else child)
            raise InputError(f"{self.path}, line {line}: <{tag}>: {error}") from None

    def parse_geometry(
        self, element: Element, is_one_based: bool
    ) -> tuple[list[float], float | None] | None:
        """Return an object's corners before rotation, and its angle in radians if it has one."""
        if (box := element.find("robndbox")) is not None:  # roLabelImg
            x, y, width, height, radians = self._parse_numbers(box, _ROTATED_TAGS)
            return [x - width / 2, y - height / 2, x + width / 2, y + height / 2], radians
        if (box := element.find("bndbox")) is None:
            return None
        x1, y1, x2, y2 = self._parse_numbers(box, _CORNER_TAGS)
        angle = None
        if (attributes := element.find("attributes")) is not None:  # CVAT
            for attribute in attributes.findall("attribute[name='rotation']"):
                angle = math.radians(self.parse_child(attribute, "value", _parse_side)) or None
        return [x1 - is_one_based, y1 - is_one_based, x2, y2], angle

    def _parse_numbers(self, parent: Element, tags: Sequence[str]) -> list[float]:
        try:
            return text.parse_numbers([parent.findtext(tag) for tag in tags])
        except InputError:
            return [self.parse_child(parent, tag, _parse_number) for tag in tags]

    def _find_line(self, element: Element) -> int:
        parser, lines = expat.ParserCreate(), []
        parser.StartElementHandler = lambda *_: lines.append(parser.CurrentLineNumber)
        parser.Parse(self.source, True)
        return lines[list(self.root.iter()).index(element)]

    def _check_prolog(self) -> None:
        """Reject DOCTYPE declarations, the only source of entities since no DTD file is read."""

        def check_doctype(_name: str, _system: object, _public: object, has_subset: int) -> None:
            if has_subset:
                location = f"{self.path}, line {parser.CurrentLineNumber}"
                raise InputError(f"{location}: declarations in a <!DOCTYPE> are not read")

        parser = expat.ParserCreate()
        parser.StartDoctypeDeclHandler, parser.StartElementHandler = check_doctype, _stop_parsing
        with contextlib.suppress(StopIteration):
            parser.Parse(self.source, True)
        parser.StartDoctypeDeclHandler = None  # breaks the reference cycle with the parser


def _stop_parsing(*_: object) -> None:
    raise StopIteration
