"""The state that all format readers share: the options, and the record of what was read."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from anchorcore.files import text
from anchorcore.files.errors import InputError
from anchorcore.files.image_paths import (
    IMAGE_DIRECTORIES,
    LABEL_DIRECTORIES,
    ImageFinder,
    derive_image_ids,
    match_names,
    mirror_directory,
)
from anchorcore.files.image_sizes import UNKNOWN_SIZE, Size, read_image_size
from anchorcore.files.labels import Labels
from anchorcore_backends.arrays import Array

#: The fraction of an image side by which a box may exceed the image without a note.
BOUNDS_TOLERANCE = 0.01

_VALIDATION_ALIASES = ("val", "valid", "validation")


@dataclasses.dataclass
class ReadContext:
    """One call of `read_labels` or `read_detections`. The first fields are its arguments."""

    images: Path | None = None
    image_sizes: Size | Mapping[str, Size] = UNKNOWN_SIZE
    class_names: Sequence[str] | None = None
    split: str | None = None
    confidence: str | None = None
    keypoints: bool | None = None
    track_ids: bool | None = None
    voc_shift: bool = False
    encoding: str = "utf-8"
    progress: Callable[[int, int], object] | None = None
    requires_scores: bool = False

    image_finder: ImageFinder = dataclasses.field(default_factory=ImageFinder)
    sources: list[Path] = dataclasses.field(default_factory=list)
    splits: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    skipped: Counter[str] = dataclasses.field(default_factory=Counter)
    first_skipped: dict[str, object] = dataclasses.field(default_factory=dict)

    def add_source(self, path: Path) -> Path:
        """Record that `path` is read, and return it."""
        self.sources.append(path)
        return path

    def add_skipped(self, reason: str, location: object, count: int = 1) -> None:
        """Record `count` skipped items. `reason` is a plural noun phrase."""
        self.skipped[reason] += count
        self.first_skipped.setdefault(reason, location)

    def add_note(self, description: str, cases: Sequence[object]) -> None:
        """Record the `cases`, if any, of something that is kept but may be a mistake."""
        if cases:
            self.notes.append(f"{description}: {len(cases):,}, first {cases[0]}")

    def format_skipped(self) -> list[str]:
        """Return one message per reason, with the count and the first location."""
        return [
            f"left out {reason}: {count:,}, first {self.first_skipped[reason]}"
            for reason, count in self.skipped.items()
        ]

    def track_progress[T](self, items: Sequence[T]) -> Iterator[T]:
        """Iterate over `items`, calling `progress` after each."""
        for completed, item in enumerate(items, 1):
            yield item
            if self.progress:
                self.progress(completed, len(items))

    def read_lines(self, path: Path, kind: str = "text") -> list[str]:
        """Read the lines of a source file."""
        return text.read_lines(self.add_source(path), kind, self.encoding)

    def read_class_names(self, path: Path) -> list[str]:
        """Read a file with one class name on each line."""
        names = [line.strip() for line in self.read_lines(path, "settings")]
        while names and not names[-1]:
            names.pop()
        if not names:
            raise InputError(f"{path} should hold the class names, but is empty", "class_names")
        if "" in names:  # tools disagree on whether a blank line takes an index
            location = f"{path}, line {names.index('') + 1}"
            raise InputError(f"{location}: a blank line makes the class indices ambiguous")
        return names

    def resolve_split(self, available: Sequence[str]) -> str | None:
        """Return the name in `available` of the requested split, which may be an alias."""
        aliases = _VALIDATION_ALIASES if self.split in _VALIDATION_ALIASES else ()
        return next((name for name in (self.split, *aliases) if name in available), None)

    def list_image_directories(self, label_directory: Path) -> list[Path]:
        """List the directories that may hold the images of the files in `label_directory`."""
        if self.images is None:
            mirrors = mirror_directory(label_directory, LABEL_DIRECTORIES, IMAGE_DIRECTORIES)
            return [*mirrors, label_directory]
        tail = label_directory.parts[-3:]
        return [self.images.joinpath(*tail[i:]) for i in range(len(tail) + 1)]

    def resolve_image_sizes(
        self,
        names: Sequence[str],
        paths: Sequence[Path | None],
        declared_sizes: Array = None,
        names_are_stems: bool = False,
    ) -> Array:
        """Return ``(M, 2)`` sizes: the declared one, else the header's, else from `image_sizes`.

        With `names_are_stems`, the name of an image without a path is its label file's stem.
        """
        sizes = np.zeros((len(names), 2), np.int64)
        if declared_sizes is not None:
            sizes[:] = np.reshape(declared_sizes, (-1, 2)).round()
        missing = np.flatnonzero((sizes <= 0).any(axis=1)).tolist()
        if not missing:
            return sizes
        if isinstance(self.image_sizes, Mapping):
            is_stem = [names_are_stems and path is None for path in paths]
            table = [*self.image_sizes.values(), UNKNOWN_SIZE]
            defaults = [table[i] for i in match_names(names, list(self.image_sizes), is_stem)]
        else:
            defaults = [self.image_sizes] * len(names)
        unreadable = []
        for i in self.track_progress(missing):
            size = read_image_size(path) if (path := paths[i]) else UNKNOWN_SIZE
            if path and size == UNKNOWN_SIZE:
                unreadable.append(path)
            sizes[i] = defaults[i] if size == UNKNOWN_SIZE else size
        self.add_note("images whose header cannot be read", unreadable)
        return sizes

    def encode_classes(self, object_names: Sequence[str]) -> tuple[list[int], Sequence[str]]:
        """Return each object's class index, and the class names: `class_names`, or else sorted."""
        names = sorted(set(object_names)) if self.class_names is None else self.class_names
        index_by_name = {name: index for index, name in enumerate(names)}
        if unknown := sorted(set(object_names) - set(index_by_name)):
            message = f"class_names lacks {len(unknown)} of the labels' classes: {unknown!r:.200}"
            raise InputError(message, "class_names")
        return [index_by_name[name] for name in object_names], names

    def finalize_labels(self, data: Labels, has_image_ids: bool = False) -> Labels:
        """Add the record of this call to `data`, with notes on suspicious values."""

        def note_images(description: str, indices: Iterable[int]) -> None:
            self.add_note(description, [data.image_names[i] for i in indices])

        x1, y1, x2, y2 = data.boxes.T
        is_empty = (x2 <= x1) | (y2 <= y1)
        note_images("kept boxes that are empty or inverted", data.image_index[is_empty])
        note_images("kept boxes that leave their image", data.image_index[is_out_of_bounds(data)])
        note_images("images of unknown size", np.flatnonzero(data.image_sizes[:, 0] == 0))
        if len(set(data.image_names)) < data.num_images:
            repeated = [name for name, count in Counter(data.image_names).items() if count > 1]
            self.add_note("names that several images have", repeated)
        if not len(data.boxes):
            self.notes.append("no image has objects")
        elif 0 < data.boxes.max() <= 1 + BOUNDS_TOLERANCE:
            self.notes.append("no coordinate is above 1, though the format's unit is the pixel")
        return dataclasses.replace(
            data,
            image_ids=data.image_ids if has_image_ids else derive_image_ids(data.image_names),
            skipped=dict(self.skipped),
            notes=(*self.format_skipped(), *self.notes),
            splits=tuple(self.splits),
            sources=(*self.sources, *filter(None, data.image_paths)),
        )


def is_out_of_bounds(data: Labels) -> Array:
    """Return which boxes exceed an image of known size by more than the tolerance plus a pixel."""
    x1, y1, x2, y2 = data.boxes.T
    height, width = data.image_sizes[data.image_index].T
    outside = (x1 < -BOUNDS_TOLERANCE * width - 1) | (x2 > (1 + BOUNDS_TOLERANCE) * width + 1)
    outside |= (y1 < -BOUNDS_TOLERANCE * height - 1) | (y2 > (1 + BOUNDS_TOLERANCE) * height + 1)
    return outside & (width > 0)


def check_not_corners(location: object, data: Labels, raw_boxes: Array, columns: str) -> None:
    """Reject `raw_boxes`, read as a position and a size, that are plausible only as corners."""
    _, _, widths, heights = raw_boxes.T
    if not ((widths >= raw_boxes[:, 0]).all() and (heights >= raw_boxes[:, 1]).all()):
        return
    if is_systematic(outside := is_out_of_bounds(data)):
        raise InputError(
            f"{location}: {outside.sum():,} of the dataset's {len(outside):,} boxes leave their "
            f"image, and all look like corners, x1 y1 x2 y2: convert them to {columns}"
        )


def is_systematic(is_invalid: Array) -> bool:
    """Return whether so many boxes are invalid that the column order must be the cause."""
    return bool(is_invalid.sum() >= max(3, len(is_invalid) / 4))
