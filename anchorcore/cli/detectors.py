"""The detector that the options describe: its anchors, assigner and input."""

import dataclasses
import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, Self

import numpy as np

from anchorcore import anchors as generators
from anchorcore.analysis.assigners import Assigner
from anchorcore.anchors.grid import Anchors
from anchorcore.cli.option_parsers import MAX_INPUT_SIDE, Size
from anchorcore.files import InputError, read_anchor_sizes, read_anchors
from anchorcore.files.anchors import read_input_size
from anchorcore.files.labels import Resize
from anchorcore.yolo.anchor_set import AnchorSet
from anchorcore_backends.arrays import Array

MAX_GRID_ANCHORS = 8_000_000
#: The number of points that task-aligned assignment selects per object in YOLO11 and YOLO26.
TASK_ALIGNED_TOP_K = 10

#: The anchors that YOLOv3 clustered from COCO, which YOLOv5 also uses.
_DEFAULT_YOLO_ANCHORS = np.array(
    [10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326], float
).reshape(9, 2)
_P3_TO_P5 = (8, 16, 32)
_P3_TO_P7 = (*_P3_TO_P5, 64, 128)


class Pyramid(NamedTuple):
    """Anchor sizes in strides, and height-to-width ratios, for each level."""

    strides: Sequence[float]
    scales: Sequence[float]
    ratios: Sequence[float]


class Preset(NamedTuple):
    """The default settings of a known detector."""

    assigner: Assigner
    size: Size = Size(640, 640)
    resize: Resize = "letterbox"
    pyramid: Pyramid | None = None
    conventions: Sequence[str] = ()  # the first is the default
    thresholds: tuple[float, float] = (0.5, 0.4)  # max_iou's positive and negative
    point_strides: Sequence[float] = ()  # for anchor-free detectors


_CONVENTIONS = ("torchvision", "mmdet", "detectron2")
_FPN_INPUT: tuple[Size, Resize] = Size(800, 1333), "shortest_edge"  # in all three conventions
RETINANET_PYRAMID = Pyramid(_P3_TO_P7, [4 * 2 ** (i / 3) for i in range(3)], (0.5, 1, 2))
_RPN_PYRAMID = Pyramid((4, 8, 16, 32, 64), [8], (0.5, 1, 2))
PRESETS = {
    "yolov5": Preset("yolov5"),
    "yolov3": Preset("yolov3", Size(416, 416)),
    "yolo11": Preset("task_aligned", point_strides=_P3_TO_P5),
    "yolo26": Preset("task_aligned", point_strides=_P3_TO_P5),
    "retinanet": Preset("max_iou", *_FPN_INPUT, RETINANET_PYRAMID, _CONVENTIONS),
    "faster-rcnn": Preset("max_iou", *_FPN_INPUT, _RPN_PYRAMID, _CONVENTIONS, (0.7, 0.3)),
    "ssd300": Preset("max_iou", Size(300, 300), "stretch", None, _CONVENTIONS[:2], (0.5, 0.5)),
    "atss": Preset("atss", *_FPN_INPUT, Pyramid(_P3_TO_P7, [8], [1]), ["mmdet"]),
    "fcos": Preset("fcos", *_FPN_INPUT, point_strides=_P3_TO_P7),
}

type AnchorFactory = Callable[[tuple[int, int]], Anchors]


@dataclasses.dataclass(frozen=True)
class Detector:
    """The arguments of `coverage`, and what `fit` needs to create anchors of the same kind."""

    name: str
    size: Size
    resize: Resize
    anchors: AnchorSet | Anchors | AnchorFactory
    assigner: Assigner
    options: dict[str, Any]
    convention: Any = None
    pyramid: Pyramid | None = None
    file: Path | None = None
    notes: Sequence[str] = ()

    @property
    def has_rescue(self) -> bool:
        """Whether the assigner has a fallback for objects that its main rule does not match."""
        return not self.assigner.startswith("yolo")

    @property
    def has_shapes(self) -> bool:
        """Whether the assigner uses the anchors' shapes."""
        return self.assigner not in ("fcos", "task_aligned")

    @property
    def counts_candidates(self) -> bool:
        """Whether the counts are of candidate points, since positives depend on predictions."""
        return self.assigner == "task_aligned"

    def format_input(self) -> str:
        """Describe the input size and the resize mode."""
        if self.resize == "shortest_edge":
            return f"shorter side {min(self.size)}, longer side at most {max(self.size)}"
        return f"{self.size}, {self.resize}"

    def format_settings(self) -> list[str]:
        """Describe the detector in two lines."""
        convention = f" ({self.convention})" if self.convention else ""
        options = ", ".join(f"{key}={value}" for key, value in self.options.items())
        return [
            f"Anchors: {self.name}{convention} at {self.format_input()}",
            f"Assigner: {self.assigner}{f' ({options})' if options else ''}",
        ]

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON values."""
        fields = {key: getattr(self, key) for key in ("name", "convention", "resize", "assigner")}
        return {**fields, "input_size": self.size._asdict(), "options": self.options}

    def replace_pyramid(self, pyramid: Pyramid) -> Self:
        """Return the same detector with other sizes and ratios."""
        anchors = functools.partial(_create_pyramid, pyramid, self.convention)
        return dataclasses.replace(self, anchors=anchors, pyramid=pyramid)


def create_detector(args: SimpleNamespace) -> Detector:
    """Create the detector that ``--anchors`` names, with the options that override its settings."""
    name, file, notes = args.anchors.lower(), None, list[str]()
    if name in PRESETS:
        preset = PRESETS[name]
    elif (file := Path(os.path.expanduser(args.anchors))).is_file():  # noqa: PTH111
        name, preset = file.name, Preset("yolov3" if file.suffix.lower() == ".cfg" else "yolov5")
    else:
        names = ", ".join(PRESETS)
        raise InputError(f"--anchors must be a file or one of {names}, got {args.anchors!r}")
    size = args.size or (file and _read_declared_size(file, args.encoding)) or preset.size
    is_fixed_size = args.size and preset.resize == "shortest_edge"
    resize = args.resize or ("letterbox" if is_fixed_size else preset.resize)
    if is_fixed_size and not args.resize and size.height != size.width:
        notes.append(
            f"--size {size} means a letterbox; for limits on the shorter and the longer side, as "
            "in torchvision, mmdet and detectron2, add --resize shortest_edge"
        )
    assigner = args.assigner or preset.assigner
    convention = args.convention or next(iter(preset.conventions), None)
    has_any_input_size = preset.pyramid or preset.point_strides
    for option, is_applicable in {
        "convention": convention in preset.conventions,
        "scales": preset.pyramid,
        "ratios": preset.pyramid,
        "strides": name != "ssd300",
        "resize": resize != "shortest_edge" or has_any_input_size,
        "assigner": not assigner.startswith("yolo") or preset.assigner.startswith("yolo"),
        "positive": assigner == "max_iou",
        "max_ratio": assigner == "yolov5",
    }.items():
        if (value := getattr(args, option)) is not None and not is_applicable:
            raise InputError(
                f"--{option.replace('_', '-')} does not apply to --anchors {name} with the "
                f"assigner {assigner}, got {value}"
            )

    anchors: AnchorSet | Anchors | AnchorFactory
    pyramid, strides = preset.pyramid, args.strides
    if pyramid:
        overrides = {key: value for key in Pyramid._fields if (value := getattr(args, key))}
        pyramid = pyramid._replace(**overrides)
        check_anchor_count(size, pyramid.strides, len(pyramid.scales) * len(pyramid.ratios))
        anchors = functools.partial(_create_pyramid, pyramid, convention)
    elif name == "ssd300":
        anchors = _create_ssd300(size, convention, notes)
    elif preset.point_strides:
        strides = strides or preset.point_strides
        check_anchor_count(size, strides, 1)
        anchors = functools.partial(_create_points, strides)
    else:
        if file:
            anchors = _read_anchor_file(file, strides, args.encoding, notes)
        else:
            strides = strides or (_P3_TO_P5[::-1] if name == "yolov3" else _P3_TO_P5)
            anchors = distribute_anchors(_DEFAULT_YOLO_ANCHORS, strides)
        check_anchor_set_count(size, anchors)
    options = _get_assigner_options(args, name, preset, assigner, convention)
    return Detector(
        name, size, resize, anchors, assigner, options, convention, pyramid, file, notes
    )


def distribute_anchors(wh: Array, strides: Sequence[Any]) -> AnchorSet:
    """Distribute anchors, in ascending order of area, evenly over the levels."""
    if len(wh) < len(strides):
        raise InputError(
            f"{len(strides)} levels need at least as many anchors, got {len(wh)}: "
            "pass fewer levels, as in --strides 32"
        )
    groups = np.array_split(np.arange(len(wh)), len(strides))
    ranks = np.argsort(np.argsort([np.prod(stride) for stride in strides], kind="stable"))
    return AnchorSet(wh, strides=strides, masks=[groups[rank].tolist() for rank in ranks])


def check_anchor_count(size: Sequence[int], strides: Sequence[float], per_cell: int) -> None:
    """Reject a grid with more than `MAX_GRID_ANCHORS` anchors before it is allocated."""
    count = per_cell * sum(math.prod(size) / stride / stride for stride in strides)
    if count > MAX_GRID_ANCHORS:
        raise InputError(
            f"these strides and this size give {count:.3g} anchors, over the limit of "
            f"{MAX_GRID_ANCHORS:,}"
        )


def check_anchor_set_count(size: Size, anchors: AnchorSet) -> None:
    """Apply `check_anchor_count` to YOLO anchors."""
    check_anchor_count(size, [min(step) for step in anchors.steps], max(map(len, anchors.masks)))


def _get_assigner_options(
    args: SimpleNamespace, name: str, preset: Preset, assigner: str, convention: str | None
) -> dict[str, Any]:
    if assigner == "yolov5":
        return {"max_ratio": 4.0 if args.max_ratio is None else args.max_ratio}
    if assigner == "task_aligned":
        return {"min_size": 2 * min(args.strides or preset.point_strides)}
    if assigner != "max_iou":
        return {}
    positive = preset.thresholds[0] if args.positive is None else args.positive
    options = {"positive": positive, "negative": min(positive, preset.thresholds[1])}
    if name == "ssd300":
        return {**options, "rescue": "first"}
    if convention in ("torchvision", "detectron2"):
        return {**options, "rescue": "anchor"}
    return {**options, "rescue": "object", **({"min_iou": 0.3} if name == "faster-rcnn" else {})}


def _create_pyramid(pyramid: Pyramid, convention: Any, size: tuple[int, int]) -> Anchors:
    strides, scales, ratios = pyramid
    check_anchor_count(size, strides, len(scales) * len(ratios))
    if pyramid == RETINANET_PYRAMID:  # torchvision truncates these sizes to integers
        return generators.retinanet(size, convention=convention)
    sizes = np.outer(strides, scales).tolist()
    return generators.pyramid(
        size, sizes=sizes, ratios=ratios, strides=strides, convention=convention
    )


def _create_points(strides: Sequence[float], size: tuple[int, int]) -> Anchors:
    check_anchor_count(size, strides, 1)
    return generators.points(size, strides)


def _create_ssd300(size: Size, convention: Any, notes: list[str]) -> Anchors:
    anchors = generators.ssd(300, convention=convention)
    if size == (300, 300):
        return anchors
    notes.append(f"SSD300's anchors are fractions of its input, and were stretched to {size}")
    gain = np.array(size[::-1], np.float32) / 300
    levels = [
        dataclasses.replace(level, stride=tuple((level.stride * gain[::-1]).tolist()))
        for level in anchors.levels
    ]
    boxes = anchors.boxes * np.tile(gain, 2)
    return Anchors(boxes, anchors.centers * gain, anchors.strides * gain, tuple(levels))


def _read_declared_size(file: Path, encoding: str) -> Size | None:
    if (sides := read_input_size(file, encoding=encoding)) is None:
        return None
    if not 1 <= min(sides) <= max(sides) <= MAX_INPUT_SIDE:
        raise InputError(
            f"{file}: width and height must be from 1 to {MAX_INPUT_SIDE}, got {Size(*sides)}: "
            "pass --size"
        )
    return Size(*sides)


def _read_anchor_file(
    file: Path, strides: Sequence[float] | None, encoding: str, notes: list[str]
) -> AnchorSet:
    try:
        return read_anchors(file, strides=strides, encoding=encoding)
    except InputError as error:
        lacks_strides = not strides and error.option == "strides"
        if not lacks_strides or len(read_anchor_sizes(file, encoding=encoding)) != 9:
            raise
    notes.append(f"{file.name} has no strides: its 9 anchors got 8,16,32, which --strides changes")
    return read_anchors(file, strides=_P3_TO_P5, encoding=encoding)
