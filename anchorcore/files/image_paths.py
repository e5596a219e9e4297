"""Resolution of the image names in label files to files and to other lists of names."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

IMAGE_DIRECTORIES = ("images", "Images", "JPEGImages")
TEXT_DIRECTORIES = ("labels", "Labels", "labelTxt")
LABEL_DIRECTORIES = (*TEXT_DIRECTORIES, "Annotations", "annotations")
_IMAGE_SUFFIXES = {"jpg", "jpeg", "jfif", "mpo", "png", "bmp", "tif", "tiff", "webp", "gif"}
_IMAGE_SUFFIXES |= {"avif", "jp2", "pgm", "ppm", "dng", "heic", "heif"}
_MAX_DEPTH = 8  # trailing components of a foreign path that are searched for locally


def is_image_name(name: str) -> bool:
    """Return whether `name` has an image suffix."""
    return "." in name and name.rpartition(".")[2].lower() in _IMAGE_SUFFIXES


def strip_image_suffix(name: str) -> str:
    """Remove one image suffix. Other dots are part of the stem."""
    stem, dot, suffix = name.rpartition(".")
    return stem if dot and suffix.lower() in _IMAGE_SUFFIXES else name


def split_path(path: str) -> tuple[str, str]:
    """Return the directory, with forward slashes, and the file name of a POSIX or Windows path."""
    directory, _, file_name = path.replace("\\", "/").rpartition("/")
    return directory, file_name


def list_directory(directory: Path) -> list[str]:
    """Return the entry names of `directory`, or none if it cannot be listed."""
    try:
        return os.listdir(directory)  # noqa: PTH208
    except (OSError, ValueError):
        return []


def mirror_directory(directory: Path, old: Sequence[str], new: Sequence[str]) -> list[Path]:
    """Replace the last component of `directory` that is in `old` with each name in `new`."""
    parts = directory.parts
    indices = [i for i, part in enumerate(parts) if part in old]
    return [Path(*parts[:i], name, *parts[i + 1 :]) for i in indices[-1:] for name in new]


def list_candidate_paths(path: str, roots: Sequence[Path], min_parts: int = 0) -> list[Path]:
    """List local candidates for a path from any machine: as written, then with fewer parents.

    At least the last `min_parts` components remain. A UNC path is searched only under `roots`.
    """
    path = path.replace("\\", "/")
    if "\0" in path:
        return []
    parts = [part for part in path.split("/") if part not in ("", ".", "..")][-_MAX_DEPTH:]
    tails = [parts[i:] for i in range(max(len(parts) - min_parts, 0) + 1)]
    candidates = [] if path.startswith("//") else [root / path for root in roots]
    candidates += [root.joinpath(*tail) for tail in tails for root in roots]
    return [Path(candidate) for candidate in dict.fromkeys(map(os.path.normpath, candidates))]


class ImageFinder:
    """Finds image files by name, with one cached listing per directory."""

    def __init__(self) -> None:
        self._listings: dict[Path, dict[str, list[str]]] = {}

    def list_images(self, directory: Path) -> dict[str, list[str]]:
        """Map each stem in `directory` to the sorted names of its image files."""
        if (listing := self._listings.get(directory)) is None:
            listing = self._listings[directory] = {}
            for name in sorted(filter(is_image_name, list_directory(directory))):
                if name[0] != ".":
                    listing.setdefault(strip_image_suffix(name), []).append(name)
        return listing

    def filter_directories(self, directories: Iterable[Path]) -> list[Path]:
        """Return the distinct `directories` that contain images."""
        return list(filter(self.list_images, dict.fromkeys(directories)))

    def find_by_stem(self, stem: str, directories: Iterable[Path]) -> list[Path]:
        """Return the images named `stem` plus one suffix, from the first directory that has any."""
        for directory in directories:
            if names := self.list_images(directory).get(stem):
                return [directory / name for name in names]
        return []

    def find_by_name(self, name: str, directories: Iterable[Path]) -> Path | None:
        """Return the image called `name`, or else the only image with the same stem."""
        paths = self.find_by_stem(strip_image_suffix(name), directories)
        return paths[0] if len(paths) == 1 else next((p for p in paths if p.name == name), None)

    def find_all(self, names: Sequence[str], roots: Sequence[Path]) -> list[Path | None]:
        """Resolve the image paths of a label file under `roots`. Distinct names share no file."""
        roots = list(filter(os.path.isdir, dict.fromkeys(roots)))
        root_entries = {"..", *(name.lower() for root in roots for name in list_directory(root))}
        image_roots = self.filter_directories(roots)
        directories: dict[str, list[Path]] = {}
        paths = []
        for parent, file_name in map(split_path, names):
            if parent not in directories:
                # Some datasets have a directory per image, so most are excluded without a search.
                may_exist = not root_entries.isdisjoint(parent.lower().split("/"))
                may_exist = may_exist or (
                    os.path.isabs(parent) and parent[:2] != "//" and os.path.isdir(parent)  # noqa: PTH112, PTH117
                )
                candidates = list_candidate_paths(parent, roots) if may_exist else None
                directories[parent] = (
                    self.filter_directories(candidates) if candidates else image_roots
                )
            searched = directories[parent]
            paths.append(self.find_by_name(file_name, searched) if searched else None)
        return drop_shared_paths(names, paths)


def drop_shared_paths(names: Sequence[str], paths: Sequence[Path | None]) -> list[Path | None]:
    """Where distinct `names` resolved to one path, keep it only for the name that it ends with."""
    if len(set(resolved := [str(path) for path in paths if path])) == len(resolved):
        return list(paths)
    names_by_path = defaultdict(set)
    for name, path in zip(names, paths, strict=True):
        if path:
            names_by_path[path].add(name)
    return [
        path if path and (len(names_by_path[path]) == 1 or _ends_with(path, name)) else None
        for name, path in zip(names, paths, strict=True)
    ]


def _ends_with(path: Path, name: str) -> bool:
    parts = Path(name.replace("\\", "/")).parts
    return path.parts[-len(parts) :] == parts


def match_names(
    names: Sequence[str], candidates: Sequence[str], is_stem: Sequence[bool]
) -> list[int]:
    """Return the index in `candidates` of the image that each name denotes, or -1.

    Whole paths are compared first, then their last two components, then file names. A match must
    be unique on both sides, and distinct names never share a candidate.

    Args:
        names: Image names, with or without a suffix.
        candidates: The same.
        is_stem: For each name, whether it came from a label file's stem. Then ``a.jpg`` denotes
            ``a.jpg.png`` rather than ``a.jpg``.
    """
    matches, matched = [-1] * len(names), set[int]()
    for depth in (0, 2, 1):  # 0 selects all components
        name_tails, tails = (
            ["/".join(name.replace("\\", "/").split("/")[-depth:]) for name in side]
            for side in (names, candidates)
        )
        stems, named = (
            list(map(strip_image_suffix, tails)),
            list(zip(name_tails, is_stem, strict=True)),
        )
        for name_keys, candidate_keys in (
            ([name if stem else None for name, stem in named], stems),
            (name_tails, tails),
            ([None if stem else strip_image_suffix(name) for name, stem in named], stems),
        ):
            candidate_groups = _group_indices(candidate_keys)
            for key, indices in _group_indices(name_keys).items():
                group = candidate_groups.get(key, [])
                is_unique = len(group) == 1 and len({names[i] for i in indices}) == 1
                if is_unique and matches[indices[0]] < 0 and group[0] not in matched:
                    matched.add(group[0])
                    for i in indices:
                        matches[i] = group[0]
            if -1 not in matches:
                return matches
    return matches


def _group_indices(keys: Iterable[str | None]) -> dict[str | None, list[int]]:
    groups: dict[str | None, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return groups


def derive_image_ids(names: Sequence[str]) -> list[int | str]:
    """Return ids for images that have none: the shortest form of the names that is unique.

    The first choice is ultralytics' convention: the file stem, as an integer if it is numeric.
    """
    stems = [strip_image_suffix(name.replace("\\", "/").rpartition("/")[2]) for name in names]
    numeric: list[int | str] = [int(x) if x.isdecimal() and len(x) < 19 else x for x in stems]
    for candidates in (numeric, map(strip_image_suffix, names), names):
        if len(set(ids := list[int | str](candidates))) == len(names):
            return ids
    return list(range(len(names)))
