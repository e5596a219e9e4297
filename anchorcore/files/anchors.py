"""Anchor files: plain lists, darknet's cfg and YOLOv5's YAML."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from anchorcore import _checks as check
from anchorcore.anchors.levels import Strides
from anchorcore.files import model_config, text
from anchorcore.files.errors import InputError
from anchorcore.files.model_config import AnchorDefinition
from anchorcore.files.writing import PathLike, write_text
from anchorcore.yolo.anchor_set import AnchorSet
from anchorcore_backends.arrays import Array

type AnchorFormat = Literal["list", "darknet", "yolov5"]

_FORMAT_BY_SUFFIX: dict[str, AnchorFormat] = {
    ".cfg": "darknet",
    ".yaml": "yolov5",
    ".yml": "yolov5",
}
_HEADING = re.compile(r"^(anchors\s*=|w(idth)?\W+h(eight)?$)", re.IGNORECASE)
_PUNCTUATION = re.compile(r"""[,;()\[\]"']""")
_DECIMAL_COMMAS = re.compile(r"\d+,\d+[;\t]\d+,\d+")
# The lines that `write_anchors` writes. A file with any other is not replaced.
_PAIRS = r"[\d.e+-]+, ?[\d.e+-]+(,\s*[\d.e+-]+, ?[\d.e+-]+)*"
_ANCHOR_LINE = re.compile(rf"|anchors:|\[yolo\]|(mask|anchors|num) *=.*|{_PAIRS}|- \[{_PAIRS}\]")


def read_anchors(
    path: PathLike, *, strides: Strides | None = None, encoding: str = "utf-8"
) -> AnchorSet:
    """Read anchors from a plain list of widths and heights, a darknet cfg or a YOLOv5 YAML.

    Strides follow from the model's layers or, failing that, from comments such as ``# P3/8``.
    They are never guessed. YOLOv2's anchors, which are in cells, come back in pixels.

    Args:
        path: The file. Its content decides the format.
        strides: One per level, in the order of the heads. They replace the file's, and a plain
            list needs them: its anchors go to the levels as in `yolo.AnchorSet`.
        encoding: The text encoding of the file.

    Raises:
        InputError: The file cannot be read, or does not determine the strides.

    Examples:
        >>> file = getfixture("tmp_path") / "anchors.txt"
        >>> _ = file.write_text("10,13, 62,45")
        >>> ac.read_anchors(file, strides=(32, 16))
        AnchorSet([[10, 13], [62, 45]], strides=(32, 16), masks=((1,), (0,)))
    """
    definition = _read_definition(Path(path), encoding)
    if strides is None and (strides := definition.strides) is None:
        raise InputError(
            f"{path} does not determine the strides of its {len(definition.wh)} anchors: pass "
            "one for each level, in the order of the heads, as in strides=(8, 16, 32)",
            "strides",
        )
    try:
        anchors = AnchorSet(definition.wh, strides=strides, masks=definition.masks)
    except ValueError as error:
        raise InputError(f"{path}: the strides do not fit: {error}", "strides") from None
    if definition.in_cells:
        return AnchorSet(
            anchors.wh * anchors.steps[0][::-1], strides=strides, masks=definition.masks
        )
    return anchors


def read_anchor_sizes(path: PathLike, *, encoding: str = "utf-8") -> Array:
    """Read just the ``(n, 2)`` widths and heights of an anchor file, which takes no strides."""
    definition = _read_definition(Path(path), encoding)
    return (
        read_anchors(path, encoding=encoding).wh if definition.in_cells else np.array(definition.wh)
    )


def read_input_size(path: PathLike, *, encoding: str = "utf-8") -> tuple[int, int] | None:
    """Read the ``(height, width)`` of the network in an anchor file, which only a cfg states."""
    return _read_definition(Path(path), encoding).input_size


def format_anchors(anchors: AnchorSet | Array, format: AnchorFormat) -> str:
    """Format anchors in a framework's syntax, with seven significant digits.

    Args:
        anchors: An `AnchorSet`. For a list, ``(n, 2)`` widths and heights will do.
        format: ``"list"``, one line; ``"darknet"``, the lines of each ``[yolo]`` section; or
            ``"yolov5"``, the ``anchors`` of a model's YAML, finest level first.

    Examples:
        >>> anchors = ac.yolo.AnchorSet([[10, 13], [62, 45.5]], strides=(8, 16))
        >>> print(format_anchors(anchors, "yolov5"))
        anchors:
          - [10,13]  # P3/8
          - [62,45.5]  # P4/16
    """
    format_lines = check.get_option("format", format, _FORMATTERS)
    if not isinstance(anchors, AnchorSet):
        if format != "list":
            raise InputError(f"{format} files group anchors by level, so pass a yolo.AnchorSet")
        anchors = AnchorSet(anchors, strides=[1])
    elif format != "list" and any(y != x for y, x in anchors.steps):
        raise InputError(f"{format} files have one stride per level, got {anchors.strides}")
    return "".join(f"{line}\n" for line in format_lines(anchors))


def write_anchors(
    path: PathLike,
    anchors: AnchorSet | Array,
    *,
    format: AnchorFormat | None = None,
    inputs: Iterable[PathLike] = (),
) -> None:
    """Write what `format_anchors` gives, atomically. `read_anchors` reads it back.

    Only the anchors are written, so a file that holds anything else is not replaced.

    Args:
        path: The file. Unless `format` is given, ``.cfg`` means darknet, ``.yaml`` and ``.yml``
            YOLOv5, and any other suffix a list.
        anchors: As in `format_anchors`.
        format: As in `format_anchors`.
        inputs: Files that must not be replaced, such as `Labels.sources`.

    Examples:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     path = pathlib.Path(directory, "anchors.txt")
        ...     ac.write_anchors(path, [[10, 13], [62, 45]])
        ...     print(path.read_text())
        10,13, 62,45
    """
    path = Path(path)
    content = format_anchors(anchors, format or _FORMAT_BY_SUFFIX.get(path.suffix.lower(), "list"))
    existing = text.read_bytes(path, "settings") if path.is_file() else b""
    lines = existing.decode("utf-8-sig", errors="replace").splitlines()
    if not all(_ANCHOR_LINE.fullmatch(text.strip_comment(line).strip()) for line in lines):
        raise InputError(
            f"cannot write {path}: it holds more than anchors, and that would be lost; "
            "write another file, and paste from it"
        )
    write_text(path, content, inputs=inputs)


def _read_definition(path: Path, encoding: str) -> AnchorDefinition:
    encoding = text.validate_encoding(encoding)
    lines = text.read_lines(path, "settings", encoding)
    is_yaml = _FORMAT_BY_SUFFIX.get(path.suffix.lower()) == "yolov5"
    if is_yaml or any(line.startswith("anchors:") for line in lines):
        return model_config.read_yolov5(path, lines, encoding)
    if any(map(model_config.DARKNET_SECTION.match, lines)):
        return model_config.read_darknet(path, lines)
    values = [x for row in text.parse_lines(path, lines, _parse_list_row) for x in row]
    if values and 0 < max(values) <= 1:
        raise InputError(f"{path}: anchors must be in pixels: multiply fractions by the input size")
    try:
        return AnchorDefinition(model_config.group_pairs(values))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse_list_row(line: str) -> list[float]:
    if _DECIMAL_COMMAS.fullmatch(line):
        raise InputError(
            f"{line!r:.60} may be two anchors, or one with decimal commas: write decimals with "
            "points, and put a comma and a space between anchors"
        )
    line = _HEADING.sub("", text.strip_comment(line))
    return text.parse_numbers(_PUNCTUATION.sub(" ", line).split())


def _format_pairs(wh: Array) -> str:
    return ", ".join(f"{w:.7g},{h:.7g}" for w, h in wh)


def _format_darknet(anchors: AnchorSet) -> Sequence[str]:
    lines = []
    for (stride, _), mask in zip(anchors.steps, anchors.masks, strict=True):
        # The comment has its own line, since darknet has no trailing comments.
        lines += ["", f"# stride {stride:g}", "[yolo]", f"mask = {','.join(map(str, mask))}"]
        lines += [f"anchors = {_format_pairs(anchors.wh)}", f"num = {len(anchors.wh)}"]
    return lines[1:]


def _format_yolov5(anchors: AnchorSet) -> Sequence[str]:
    if len(set(counts := [len(mask) for mask in anchors.masks])) > 1:
        raise InputError(f"yolov5 files have as many anchors on each level, got {counts}")
    lines = ["anchors:"]
    levels = zip(anchors.steps, anchors.in_pixels, strict=True)
    for (stride, _), wh in sorted(levels, key=lambda level: level[0]):
        level = math.log2(stride)
        name = f"P{level:g}/" if level.is_integer() and level >= 0 else "stride "
        lines.append(f"  - [{_format_pairs(wh)}]  # {name}{stride:g}")
    return lines


_FORMATTERS: dict[str, Callable[[AnchorSet], Sequence[str]]] = {
    "list": lambda anchors: [_format_pairs(anchors.wh)],
    "darknet": _format_darknet,
    "yolov5": _format_yolov5,
}
