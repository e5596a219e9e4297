"""Discovery of a dataset's files, and pairing of per-image label files with their images."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from anchorcore.files import text
from anchorcore.files.context import ReadContext
from anchorcore.files.errors import InputError
from anchorcore.files.image_paths import (
    IMAGE_DIRECTORIES,
    TEXT_DIRECTORIES,
    drop_shared_paths,
    list_candidate_paths,
    list_directory,
    mirror_directory,
    split_path,
    strip_image_suffix,
)

_CLASS_NAMES_FILE = re.compile(r"_?classes\.txt|[^.].*\.names|_darknet\.labels", re.IGNORECASE)
_DOCUMENTATION_FILE = re.compile(r"(readme|licen[cs]e)(\..*)?\.txt", re.IGNORECASE)


class Entry(NamedTuple):
    """One image, which may lack its label file or its image file."""

    label_path: Path | None
    image_path: Path | None
    name: str = ""  # set by `read_entries`


class DirectoryTree(NamedTuple):
    """The sorted candidate label files under a directory, and its subdirectories."""

    xml: list[Path]
    json: list[Path]
    txt: list[Path]
    directories: list[Path]


def scan_directory(root: Path) -> DirectoryTree:
    """List `root` recursively, without hidden files, documentation and class name files."""

    def raise_input_error(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}")

    tree = DirectoryTree([], [], [], [])
    paths_by_suffix = {".xml": tree.xml, ".json": tree.json, ".txt": tree.txt}
    visited = set()
    for parent, children, file_names in os.walk(root, onerror=raise_input_error, followlinks=True):
        directory = Path(parent)
        if (resolved := directory.resolve()) in visited:
            children.clear()
            continue
        visited.add(resolved)
        tree.directories.append(directory)
        children[:] = sorted(name for name in children if name[0] != "." and name != "__MACOSX")
        for name in sorted(file_names):
            paths = paths_by_suffix.get(name[name.rfind(".") :].lower())
            if paths is None or name[0] == ".":
                continue
            if not (_CLASS_NAMES_FILE.fullmatch(name) or _DOCUMENTATION_FILE.fullmatch(name)):
                paths.append(directory / name)
    return tree


def find_class_names_file(directories: Iterable[Path]) -> Path | None:
    """Return the class names file of the first of `directories` that has exactly one."""
    for directory in directories:
        if len(names := list(filter(_CLASS_NAMES_FILE.fullmatch, list_directory(directory)))) == 1:
            return directory / names[0]
    return None


def find_label_directory(image_directory: Path) -> Path | None:
    """Return the label directory that mirrors `image_directory`, or else that directory itself."""
    mirrors = mirror_directory(image_directory, IMAGE_DIRECTORIES, TEXT_DIRECTORIES)
    return next(filter(os.path.isdir, (*mirrors, image_directory)), None)


def find_images(label_paths: Sequence[Path], context: ReadContext) -> list[list[Path]]:
    """Return each label file's images: those whose name, without its last suffix, is its stem.

    Some tools append to the whole name. So ``a.jpg.txt`` falls back on ``a.jpg``, unless that
    image has the label file ``a.txt``.
    """
    finder = context.image_finder
    parents = [path.parent for path in label_paths]
    directories = {
        parent: finder.filter_directories(context.list_image_directories(parent))
        for parent in dict.fromkeys(parents)
    }
    images = []
    for path, parent in zip(label_paths, parents, strict=True):
        stem, searched = path.stem, directories[parent]
        paths = finder.find_by_stem(stem, searched)
        if not paths and (image_stem := strip_image_suffix(stem)) != stem:
            has_label_file = (parent / f"{image_stem}{path.suffix}").exists()
            candidates = [] if has_label_file else finder.find_by_stem(image_stem, searched)
            paths = [candidate for candidate in candidates if candidate.name == stem]
        images.append(paths)
    if context.images is None or len(directories) == 1:
        return images
    # With images="images/train", labels/val/a.txt must not take the image of labels/train/a.txt.
    pairs = list(zip(parents, images, strict=True))
    owned = {x for parent, paths in pairs for x in paths if x.parent.name == parent.name}
    return [
        [x for x in paths if x not in owned or x.parent.name == parent.name]
        for parent, paths in pairs
    ]


def pair_label_files(label_paths: Sequence[Path], context: ReadContext) -> list[Entry]:
    """Pair label files with their images. As in trainers, a.jpg and a.png both get a.txt."""
    entries = []
    for label_path, images in zip(label_paths, find_images(label_paths, context), strict=True):
        entries += [Entry(label_path, path) for path in images] or [Entry(label_path, None)]
    return entries


def pair_directory(
    label_paths: Sequence[Path], context: ReadContext, image_directories: Iterable[Path] = ()
) -> list[Entry]:
    """Pair label files, and add the unlabeled images beside theirs or in `image_directories`."""
    entries = pair_label_files(label_paths, context)
    labeled: dict[Path, set[str]] = {directory: set() for directory in image_directories}
    for entry in entries:
        if entry.image_path:
            labeled.setdefault(entry.image_path.parent, set()).add(entry.image_path.name)
    for directory, labeled_names in labeled.items():
        names = set[str]().union(*context.image_finder.list_images(directory).values())
        entries += [Entry(None, directory / name) for name in sorted(names - labeled_names)]
    return entries


def pair_listed_images(path: Path, roots: Sequence[Path], context: ReadContext) -> list[Entry]:
    """Pair the images that a darknet ``train.txt`` lists with their label files."""
    names = text.parse_lines(path, context.read_lines(path), lambda line: line.strip("\"'"))
    directories: dict[str, tuple[Path | None, list[Path]]] = {}
    label_paths, image_paths = [], []
    for parent, file_name in map(split_path, names):
        if parent not in directories:
            candidates = list_candidate_paths(parent, roots, min_parts=1)
            explicit = list_candidate_paths(parent, [context.images]) if context.images else []
            directories[parent] = (
                next(filter(None, map(find_label_directory, candidates)), None),
                context.image_finder.filter_directories(explicit + candidates),
            )
        label_directory, image_directories = directories[parent]
        label_path = label_directory and label_directory / f"{strip_image_suffix(file_name)}.txt"
        label_paths.append(label_path if label_path and os.path.isfile(label_path) else None)  # noqa: PTH113
        image_paths.append(context.image_finder.find_by_name(file_name, image_directories))
    entries = []
    for name, entry in zip(
        names, map(Entry, label_paths, drop_shared_paths(names, image_paths)), strict=True
    ):
        if entry.label_path or entry.image_path:
            entries.append(entry)
        else:
            location = f"{split_path(name)[1]!r:.60} in {path}"
            context.add_skipped("listed images with neither image file nor labels", location)
    return entries


def read_entries[T](
    entries: Sequence[Entry], parse: Callable[[str], T], context: ReadContext
) -> Iterator[tuple[Entry, list[T]]]:
    """Yield each entry, named by its path under the common parent directory, with its rows."""
    parsed: list[tuple[Entry, list[T]]] = []
    for entry in context.track_progress(entries):
        if entry.label_path is None:
            parsed.append((entry, []))
            continue
        lines = context.read_lines(entry.label_path)
        try:
            parsed.append((entry, text.parse_lines(entry.label_path, lines, parse)))
        except InputError:
            if entry.image_path or len(entries) == 1 or any(map(is_numeric_row, lines)):
                raise
            context.add_skipped("text files that hold no labels", entry.label_path)
    unlabeled = [entry.image_path for entry, _ in parsed if entry.label_path is None]
    context.add_note("images without a label file, kept as images without objects", unlabeled)
    paths = [(entry.image_path or Path(str(entry.label_path)[:-4])).parts for entry, _ in parsed]
    parents = {parts[:-1] for parts in paths}
    common_length = len(Path(os.path.commonpath([Path(*x) for x in parents])).parts) if paths else 0
    for (entry, rows), parts in zip(parsed, paths, strict=True):
        yield entry._replace(name="/".join(parts[common_length:])), rows


def is_numeric_row(line: str) -> bool:
    """Distinguish a label row, even a malformed one, from prose, paths and lists of names."""
    fields = text.split_row(line)
    number_count = sum(map(text.is_number, fields))
    return number_count >= 3 and len(fields) - number_count <= 2
