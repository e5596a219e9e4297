"""Parsers of command-line option values."""

import re
from typing import NamedTuple

import typer

MAX_INPUT_SIDE = 4096
_MAX_LIST_LENGTH, _MIN_VALUE, _MAX_VALUE = 16, 0.001, 4096
_MAX_CATEGORY_IDS = 100_000  # the readers' limit on classes, whose import would slow --help


class Size(NamedTuple):
    """A size in the library's order. The command line uses the opposite order."""

    height: int
    width: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


def _parse_size(text: str) -> Size | None:
    """Parse ``640`` or ``WIDTHxHEIGHT``, and return None for anything else."""
    sides = re.fullmatch(r"\s*(\d{1,9})\s*(?:[xX\N{MULTIPLICATION SIGN}]\s*(\d{1,9})\s*)?", text)
    return Size(int(sides[2] or sides[1]), int(sides[1])) if sides else None


def parse_input_size(text: str) -> Size:
    """Parse the size of a network's input."""
    size = _parse_size(text)
    if size is None or not 1 <= min(size) <= max(size) <= MAX_INPUT_SIDE:
        raise typer.BadParameter(
            "expected a side such as 640, or WIDTHxHEIGHT such as 640x384, "
            f"from 1 to {MAX_INPUT_SIDE}, got {text!r}"
        )
    return size


def parse_image_sizes(text: str) -> Size | str:
    """Parse the size of all images, or the path of labels that have sizes."""
    if size := _parse_size(text):
        return size
    if re.fullmatch(r"\W*\d+\s*[,* ]\s*\d+\W*", text):
        raise typer.BadParameter(f"expected WIDTHxHEIGHT such as 1280x720, got {text!r}")
    return text


def parse_numbers(text: str) -> tuple[float, ...]:
    """Parse a list, with or without a config's brackets."""
    try:
        values = tuple(map(float, text.strip("[]() ").replace(",", " ").split()))
    except ValueError:
        values = ()
    if not 0 < len(values) <= _MAX_LIST_LENGTH or not all(
        _MIN_VALUE <= x <= _MAX_VALUE for x in values
    ):
        raise typer.BadParameter(
            f"expected 1 to {_MAX_LIST_LENGTH} numbers from {_MIN_VALUE} to {_MAX_VALUE}, "
            f"as in 8,16,32, got {text!r}"
        )
    return values


def parse_percentage(text: str) -> float:
    """Parse ``2`` or ``2%``."""
    if not re.fullmatch(r"(\d+\.?\d*|\.\d+)%?", text) or float(text.rstrip("%")) > 100:
        raise typer.BadParameter(f"expected a percentage from 0 to 100, got {text!r}")
    return float(text.rstrip("%"))


def parse_category_ids(text: str) -> tuple[int, ...]:
    """Parse integers and inclusive ranges, as in ``1-11,13,14``."""
    matches = [re.fullmatch(r"\s*(\d{1,18})(?:-(\d{1,18}))?\s*", x) for x in text.split(",")]
    spans = [range(int(x[1]), int(x[2] or x[1]) + 1) for x in matches if x]
    if len(spans) < len(matches) or not all(spans) or sum(map(len, spans)) > _MAX_CATEGORY_IDS:
        raise typer.BadParameter(
            f"expected at most {_MAX_CATEGORY_IDS:,} ids, as in 1-11,13,14, got {text!r:.60}"
        )
    return tuple(category_id for span in spans for category_id in span)
