"""The anchors in a model's definition, with the strides that follow from its layers."""

import contextlib
import dataclasses
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from anchorcore.files import text
from anchorcore.files.errors import InputError

DARKNET_SECTION = re.compile(r"\s*\[\s*([A-Za-z]\w*)\s*\]")
_STRIDE_COMMENT = re.compile(r"#[ \t]*(?:P\d+/|stride )(\d+(?:\.\d+)?)\s*$")

_DARKNET_HEADS = ("yolo", "gaussian_yolo", "region")
_DARKNET_STRIDED = ("convolutional", "conv", "maxpool", "max", "local_avgpool", "reorg", "reorg3d")
_DARKNET_NEUTRAL = (*_DARKNET_HEADS, "route", "shortcut", "sam", "scale_channels", "dropout")

# YOLOv5's and YOLOv7's modules that have a stride among their arguments: its index in them.
_STRIDE_ARGUMENT = {"nn.MaxPool2d": 1, "SP": 1, "Focus": 2, "GhostBottleneck": 2}
_STRIDE_ARGUMENT |= dict.fromkeys(["Conv", "DWConv", "GhostConv", "RepConv", "nn.Conv2d"], 2)
_HALVING = ("Focus", "MP", "ReOrg", "DownC")
_NEUTRAL = re.compile(r"(C3|SPP|Bottleneck).*|Concat|Shortcut|nn\.(ZeroPad2d|BatchNorm2d)")


class AnchorDefinition(NamedTuple):
    """The anchors that a file defines."""

    wh: list[list[float]]
    masks: list[list[int]] | None = None
    strides: list[float] | None = None
    in_cells: bool = False
    input_size: tuple[int, int] | None = None


def group_pairs(values: Sequence[float]) -> list[list[float]]:
    """Group numbers into widths and heights."""
    if not values or len(values) % 2:
        raise InputError(f"expected pairs of width and height, got {len(values)} numbers")
    if min(values) <= 0:
        raise InputError(f"widths and heights must be positive, got {min(values):g}")
    return [list(values[i : i + 2]) for i in range(0, len(values), 2)]


def _concatenate_levels(
    levels: list[list[list[float]]], strides: list[float] | None
) -> AnchorDefinition:
    wh: list[list[float]] = []
    masks = []
    for level in levels:
        masks.append(list(range(len(wh), len(wh) + len(level))))
        wh += level
    return AnchorDefinition(wh, masks, strides)


def _parse_stride_comments(lines: Sequence[str], levels: int) -> list[float] | None:
    """Read the comments that label levels, as in ``# P3/8``, if there is one for each."""
    strides = [float(match[1]) for match in map(_STRIDE_COMMENT.search, lines) if match]
    return strides if len(strides) == levels and all(strides) else None


@dataclasses.dataclass
class _Section:
    path: Path
    kind: str
    line: int
    options: dict[str, tuple[str, int]] = dataclasses.field(default_factory=dict)

    def get_numbers(self, key: str, *default: float) -> list[float]:
        if key not in self.options:
            return list(default)
        try:
            return text.parse_numbers(self.options[key][0].replace(",", " ").split())
        except InputError as error:
            raise self.create_error(key, error) from None

    def create_error(self, key: str, cause: object) -> InputError:
        line = self.options.get(key, ("", self.line))[1]
        return InputError(f"{self.path}, line {line}: {key}: {cause}")


def read_darknet(path: Path, lines: Sequence[str]) -> AnchorDefinition:
    """Read a cfg, in which each head repeats all anchors and selects some by a mask."""
    sections: list[_Section] = []
    for line_number, line in enumerate(lines, 1):
        key, equals, value = re.split("[#;]", line, maxsplit=1)[0].partition("=")
        if match := DARKNET_SECTION.match(line):
            sections.append(_Section(path, match[1].lower(), line_number))
        elif equals and sections:  # of a key that is repeated, darknet takes the first
            sections[-1].options.setdefault(key.strip().lower(), (value, line_number))
    if not (heads := [section for section in sections if section.kind in _DARKNET_HEADS]):
        raise InputError(f"{path} has no [yolo] or [region] section")
    tables, masks = zip(*map(_parse_darknet_head, heads), strict=True)
    strides = _trace_darknet_strides(sections) or _parse_stride_comments(lines, len(heads))
    if all(table == tables[0] for table in tables):
        definition = AnchorDefinition(tables[0], list(masks), strides)
    else:
        heads_anchors = zip(tables, masks, strict=True)
        definition = _concatenate_levels(
            [[table[i] for i in mask] for table, mask in heads_anchors], strides
        )
    if len(heads) > 1 and any(head.kind == "region" for head in heads):
        raise InputError(f"{path}: a [region] section must be the only head")
    sides = [int(side) for key in ("height", "width") for side in sections[0].get_numbers(key)[:1]]
    input_size = (sides[0], sides[1]) if len(sides) == 2 else None
    return definition._replace(in_cells=heads[0].kind == "region", input_size=input_size)


def _parse_darknet_head(head: _Section) -> tuple[list[list[float]], list[int]]:
    values = head.get_numbers("anchors")
    try:
        wh = group_pairs(values)
    except InputError as error:
        raise head.create_error("anchors", error) from None
    mask = head.get_numbers("mask", *range(len(wh)))
    if not mask or not set(mask) <= set(range(len(wh))):
        raise head.create_error(
            "mask", f"expected numbers from 0 to {len(wh) - 1}, got {mask!r:.60}"
        )
    return wh, list(map(int, mask))


def _trace_darknet_strides(sections: Sequence[_Section]) -> list[float] | None:
    """Follow the layers to each head. A layer of unknown effect has stride 0, as do later ones."""
    if sections[0].kind not in ("net", "network"):
        return None
    strides: list[float] = []
    for layer in sections[1:]:
        stride = strides[-1] if strides else 1
        if key := {"route": "layers", "scale_channels": "from"}.get(layer.kind):
            source = int([*layer.get_numbers(key), len(strides)][0])
            stride = strides[source] if -len(strides) <= source < len(strides) else 0
        step = [*layer.get_numbers("stride"), 2 if layer.kind == "upsample" else 1][0]
        if step <= 0 or layer.options.keys() & {"stride_x", "stride_y", "reverse"}:
            stride = 0
        elif layer.kind == "upsample":
            stride /= step
        elif layer.kind not in _DARKNET_NEUTRAL:
            stride *= step * (layer.kind in _DARKNET_STRIDED)
        strides.append(stride)
    layers = zip(sections[1:], strides, strict=True)
    return _validate_strides([stride for layer, stride in layers if layer.kind in _DARKNET_HEADS])


def read_yolov5(path: Path, lines: Sequence[str], encoding: str) -> AnchorDefinition:
    """Read a model's YAML, or just its ``anchors``: a row of numbers for each level."""
    model = text.read_yaml(path, encoding)
    rows = model.get("anchors") if isinstance(model, dict) else model
    if not isinstance(rows, list) or not rows:
        raise InputError(f"{path}: anchors must be a list for each level, got {rows!r:.60}")
    start = next((i for i, line in enumerate(lines) if line.lstrip().startswith("anchors")), 0)
    try:
        if not all(isinstance(row, list) for row in rows):
            return AnchorDefinition(group_pairs(text.parse_numbers(rows)))
        flat = [[x for item in row for x in _to_list(item)] for row in rows]
        levels = [group_pairs(text.parse_numbers(row)) for row in flat]
    except InputError as error:
        raise InputError(f"{path}, line {start + 1}: anchors: {error}") from None
    anchor_lines = [line for line in lines[start:] if line.strip()[:1] not in ("", "#")][
        : len(levels) + 1
    ]
    strides = _trace_yolov5_strides(model, len(levels)) or _parse_stride_comments(
        anchor_lines, len(levels)
    )
    definition = _concatenate_levels(levels, strides)
    # Rows of one pair each, without strides that mark them as levels, are a plain list.
    return (
        AnchorDefinition(definition.wh)
        if strides is None and len(definition.wh) == len(levels)
        else definition
    )


def _trace_yolov5_strides(model: Any, levels: int) -> list[float] | None:
    """Follow the rows ``[from, repeats, module, arguments]`` to the last, which is the head."""
    with contextlib.suppress(LookupError, TypeError, ValueError, ArithmeticError):
        *layers, (inputs, *_) = model["backbone"] + model["head"]
        strides: list[float] = []
        for source, repeats, module, arguments in layers:
            input_stride = strides[int(_to_list(source)[0])] if strides else 1
            factor = _get_stride_factor(module, arguments)
            # How often a module repeats depends on depth_multiple too.
            strides.append(input_stride * factor if factor == 1 or int(repeats) == 1 else 0)
        if len(inputs) in (levels, 2 * levels):  # auxiliary heads come last
            return _validate_strides([strides[int(i)] for i in inputs[:levels]])
    return None


def _get_stride_factor(module: str, arguments: list[Any]) -> float:
    """Return by how much a module multiplies the stride, or 0 if that is not known."""
    if module == "nn.Upsample":
        return 1 / float(arguments[1])
    factor = 2.0 if module in _HALVING else 1.0
    if (argument_index := _STRIDE_ARGUMENT.get(module)) is None:
        return factor if module in _HALVING or _NEUTRAL.fullmatch(module) else 0
    default = arguments[0] if module == "nn.MaxPool2d" else 1
    return factor * float(arguments[argument_index] if len(arguments) > argument_index else default)


def _validate_strides(strides: list[float]) -> list[float] | None:
    return strides if all(0 < stride <= text.MAX_NUMBER for stride in strides) else None


def _to_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
