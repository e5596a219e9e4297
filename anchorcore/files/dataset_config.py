"""The config of a YOLO dataset: ultralytics' ``data.yaml`` or darknet's ``obj.data``."""

import math
import os
import re
from pathlib import Path
from typing import Any, Self

from anchorcore.files import discovery, text
from anchorcore.files.context import ReadContext
from anchorcore.files.discovery import Entry
from anchorcore.files.errors import InputError
from anchorcore.files.image_paths import list_candidate_paths

SUFFIXES = (".yaml", ".yml", ".data")
SPLIT_NAMES = ("train", "val", "valid", "validation", "minival", "test")
_ROBOFLOW_PATH = re.compile(r"\.\./(train|valid|test)/images")
_EMPTY_VALUES: tuple[object, ...] = (None, "", "~", "null", "None", [])


class DatasetConfig:
    """A dataset's splits and classes. Its paths often come from another machine."""

    def __init__(self, path: Path, context: ReadContext) -> None:
        self.path, self.context = path, context
        settings: Any
        if path.suffix.lower() == ".data":
            pairs = (line.partition("=") for line in context.read_lines(path, "settings"))
            settings = {key.strip(): text.strip_comment(value).strip() for key, _, value in pairs}
        else:
            settings = text.read_yaml(context.add_source(path), context.encoding)
        settings = settings if isinstance(settings, dict) else {}
        self.settings = {key: x for key, x in settings.items() if x not in _EMPTY_VALUES}
        self.roots = [*self._list_declared_roots(), path.parent]

    @classmethod
    def find_in_directory(cls, directory: Path, context: ReadContext) -> Self | None:
        """Return the config in `directory`: ``data.yaml``, or else the only one with names."""
        if (default := directory / "data.yaml").exists():
            return cls(default, context)
        configs = []
        for path in (p for suffix in SUFFIXES for p in sorted(directory.glob(f"[!.]*{suffix}"))):
            try:
                configs.append(cls(path, context))
            except InputError as error:
                context.notes.append(f"ignored a file that is no readable dataset config: {error}")
        configs = [config for config in configs if "names" in config.settings]
        if len(configs) > 1:
            context.notes.append(f"used no dataset config, since there are several in {directory}")
        return configs[0] if len(configs) == 1 else None

    def get_class_names(self) -> list[str] | None:
        """Return the class names, which the config gives as a list, a mapping or a file."""
        names = self.settings.get("names")
        if isinstance(names, str):
            candidates = list_candidate_paths(names, self.roots, min_parts=1)
            if path := next(filter(os.path.isfile, candidates), None):
                return self.context.read_class_names(path)
            self.context.notes.append(f"found no class names file {names!r:.80} for {self.path}")
            return None
        if isinstance(names, dict):
            by_index = {self._parse_integer("names", key): name for key, name in names.items()}
            names = [by_index.get(i, str(i)) for i in range(max(by_index, default=-1) + 1)]
        class_count = self.settings.get("nc")
        if names is None and class_count is not None:
            return [str(i) for i in range(self._parse_integer("nc", class_count))]
        if not names:
            return None
        if not all(isinstance(name, str) for name in names):
            raise InputError(f"{self.path}: each of the names must be text, got {names!r:.80}")
        if class_count and not (text.is_number(class_count) and float(class_count) == len(names)):
            self.context.notes.append(
                f"nc is {class_count!s:.20}, but the {len(names)} names were used, in {self.path}"
            )
        return list(names)

    def count_keypoint_values(self) -> int:
        """Return how many numbers follow each box in a pose dataset, and otherwise 0."""
        shape = self.settings.get("kpt_shape", [0, 0])
        if not isinstance(shape, list) or len(shape) != 2:
            raise InputError(f"{self.path}: kpt_shape must be two numbers, got {shape!r:.60}")
        return math.prod(self._parse_integer("kpt_shape", length) for length in shape)

    def list_entries(self) -> list[Entry]:
        """List the images of the requested split, or of all splits, each once."""
        context = self.context
        splits = [name for name in SPLIT_NAMES if name in self.settings]
        if context.split is not None:
            if (split := context.resolve_split(splits)) is None:
                message = f"{self.path} has no split {context.split!r}, only {splits}"
                raise InputError(message, "split")
            splits = [split]
        elif not splits and "names" not in self.settings:
            raise InputError(f"{self.path} describes no dataset: it has no train, val or names")
        entries, found_splits, missing = [], [], []
        for split in splits:
            value = self.settings[split]
            for path in dict.fromkeys(map(str, value if isinstance(value, list) else [value])):
                if split_entries := self._list_split_entries(path):
                    entries += split_entries
                    found_splits.append(split)
                else:
                    missing.append(f"{split}: {path!r:.80} in {self.path}")
        needs_fallback = context.split is None and not any(entry.label_path for entry in entries)
        if needs_fallback and (fallback := self._list_adjacent_entries(has_splits=bool(splits))):
            return fallback
        if not entries:
            raise InputError(
                f"found no labels for {missing[0] if missing else self.path}: correct the path "
                "there, or pass the label directory"
            )
        for location in missing:
            context.add_skipped("splits whose labels were not found", location)
        context.splits += dict.fromkeys(found_splits)
        return list(dict.fromkeys(entries))

    def _list_declared_roots(self) -> list[Path]:
        """List the candidates for ``path:``, which may be relative to the working directory."""
        root, directory = self.settings.get("path"), self.path.parent
        if not isinstance(root, str):
            return []
        bases = [directory, directory / "datasets", directory.parent]
        candidates = list_candidate_paths(root, bases, min_parts=1)
        in_working_directory = list_candidate_paths(root, [Path.cwd()], min_parts=1)[:1]
        # Every working directory has a ".", so for that value the config's directory goes first.
        if os.path.normpath(root) == ".":
            return candidates + in_working_directory
        return in_working_directory + candidates

    def _list_split_entries(self, path: str) -> list[Entry]:
        context = self.context
        if path.lower().endswith(".txt"):
            for file in filter(os.path.isfile, list_candidate_paths(path, self.roots, min_parts=1)):
                return discovery.pair_listed_images(file, [file.parent, *self.roots], context)
            return []
        # Roboflow writes "../train/images" for a directory beside the config.
        candidates = [self.path.parent / path[3:]] if _ROBOFLOW_PATH.fullmatch(path) else []
        # With one component, "train/images" and "valid/images" would both become "images".
        candidates += list_candidate_paths(path, self.roots, min_parts=2)
        for directory in candidates:
            label_directory = discovery.find_label_directory(directory)
            label_paths = discovery.scan_directory(label_directory).txt if label_directory else []
            has_images = os.path.isdir(directory) and not (label_paths and context.images)  # noqa: PTH112
            subdirectories = discovery.scan_directory(directory).directories if has_images else []
            if entries := discovery.pair_directory(label_paths, context, subdirectories):
                return entries
        return []

    def _list_adjacent_entries(self, has_splits: bool) -> list[Entry]:
        """List the labels in the config's directory, or in the ``labels`` directory there."""
        parent = self.path.parent
        directory = next(filter(Path.is_dir, [parent / "labels", parent]))
        label_paths = discovery.scan_directory(directory).txt
        if has_splits and directory == parent:  # subdirectories may hold other datasets
            label_paths = [path for path in label_paths if path.parent == directory]
        if label_paths:
            self.context.notes.append(f"found no split of {self.path.name}, and read {directory}")
        return discovery.pair_directory(label_paths, self.context)

    def _parse_integer(self, key: str, value: Any) -> int:
        try:
            return text.parse_class_id(text.parse_numbers([value])[0], None)
        except InputError:
            expected = f"integers from 0 to {text.MAX_CLASSES - 1}"
            raise InputError(f"{self.path}: {key} takes {expected}, got {value!r:.60}") from None
