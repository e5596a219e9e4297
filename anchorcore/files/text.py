"""Parsing of lines, numbers and YAML within size limits, with errors that name the location."""

import codecs
import contextlib
import math
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from anchorcore._extras import require_extra
from anchorcore.files.errors import InputError

#: The largest file of each kind, in MiB.
MAX_MEBIBYTES = {"JSON": 8192, "text": 1024, "XML": 64, "settings": 2}
MAX_YAML_DEPTH = 32
MAX_YAML_VALUES = 500_000
MAX_NUMBER = 1e9
MAX_CLASSES = 100_000

_COMMENT = re.compile(r"(?:^|\s)#.*")


@contextlib.contextmanager
def open_binary(path: Path, kind: str) -> Iterator[BinaryIO]:
    """Open a regular file that is within the size limit of its `kind`."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path} is not a regular file")
        if status.st_size > MAX_MEBIBYTES[kind] << 20:
            raise InputError(
                f"{path} is over the limit of {MAX_MEBIBYTES[kind]} MiB for {kind} files"
            )
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def read_bytes(path: Path, kind: str) -> bytes:
    """Read a regular file that is within the size limit of its `kind`."""
    with open_binary(path, kind) as file:
        return file.read()


def validate_encoding(encoding: str) -> str:
    """Return the canonical name of a text encoding, which is "utf-8" for all its aliases."""
    try:
        "a".encode(encoding)  # unlike codecs.lookup, this rejects binary codecs such as "hex"
    except (LookupError, TypeError, ValueError):
        raise InputError(
            f"encoding must be a text encoding such as gbk or cp1252, got {encoding!r:.60}",
            "encoding",
        ) from None
    return codecs.lookup(encoding).name


def decode_text(path: Path, content: bytes, encoding: str) -> str:
    """Decode the `content` of the file at `path`."""
    try:
        return content.decode("utf-8-sig" if encoding == "utf-8" else encoding)
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}, line {line_number}: the text is not valid {encoding.upper()}; save the file "
            'as UTF-8, or pass its encoding, such as encoding="gbk" or encoding="cp1252"',
            "encoding",
        ) from None


def read_lines(path: Path, kind: str, encoding: str) -> list[str]:
    """Read the lines of a text file with any line ending."""
    return decode_text(path, read_bytes(path, kind), encoding).splitlines()


@contextlib.contextmanager
def translate_memory_error(path: object) -> Iterator[None]:
    """Raise `InputError` if reading `path` exhausts the memory."""
    try:
        yield
    except MemoryError:
        raise InputError(
            f"out of memory while reading {path}: raise the memory limit, or split the file"
        ) from None


def parse_lines[T](path: Path, lines: Iterable[str], parse: Callable[[str], T]) -> list[T]:
    """Parse each line that is neither blank nor a comment, adding the location to any error."""
    rows = []
    for line_number, line in enumerate(lines, 1):
        if (line := line.strip()) and line[0] != "#":
            try:
                rows.append(parse(line))
            except InputError as error:
                raise InputError(f"{path}, line {line_number}: {error}", error.option) from None
    return rows


def strip_comment(line: str) -> str:
    """Truncate a line at a ``#`` that starts a word."""
    return _COMMENT.sub("", line) if "#" in line else line


def split_row(line: str) -> list[str]:
    """Split a row at spaces, tabs, semicolons, and commas unless those are decimal commas."""
    line = strip_comment(line).replace(";", " ")
    fields = line.split()
    if "," not in line:
        return fields
    decimal = len(fields) >= 5 and "." not in line and ", " not in line
    return line.replace(",", "." if decimal else " ").split()


def parse_numbers(fields: Sequence[Any]) -> list[float]:
    """Convert text to finite numbers within the limit."""
    try:
        values = list(map(float, fields))
        if math.hypot(*values) <= MAX_NUMBER:  # one call validates a typical row
            return values
    except (TypeError, ValueError, OverflowError):
        pass
    for field in fields:
        if not is_number(field):
            raise InputError(f"expected a number, got {field!r:.60}")
        if not abs(float(field)) <= MAX_NUMBER:
            raise InputError(f"numbers must be finite and at most 1e9, got {field!r:.60}")
    return list(map(float, fields))


def is_number(field: Any) -> bool:
    """Return whether `float` accepts `field`."""
    try:
        float(field)
    except (TypeError, ValueError, OverflowError):
        return False
    return True


def parse_class_id(value: float, names: Sequence[str] | None) -> int:
    """Return a class index, which must have a name if there are `names`."""
    if not value.is_integer() or not 0 <= value < MAX_CLASSES:
        expected = f"an integer from 0 to {MAX_CLASSES - 1}"
        raise InputError(f"the class must be {expected}, got {value:.10g}")
    if names is not None and value >= len(names):
        raise InputError(
            f"class {value:.0f} has no name: the dataset names classes 0 to {len(names) - 1}; "
            "pass all names as class_names=",
            "class_names",
        )
    return int(value)


def parse_flag(value: Any) -> bool:
    """Parse a boolean as labeling tools write it. An empty value is false."""
    token = str(value).strip().lower()
    if token in ("", "0", "none", "unspecified", "false", "no"):
        return False
    return token in ("true", "yes") or parse_numbers([value])[0] != 0


def read_yaml(path: Path, encoding: str) -> Any:
    """Read YAML as dicts, lists and strings, so that a class named ``no`` or ``007`` stays text."""
    with require_extra("files"):
        import yaml

    source = decode_text(path, read_bytes(path, "settings"), encoding)
    source = source.replace("\xa0", " ")  # text pasted from a web page has no-break spaces
    loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
    try:
        _check_yaml_size(path, yaml.parse(source, loader))
        return yaml.load(source, loader)
    except yaml.MarkedYAMLError as error:
        row = error.problem_mark.line if error.problem_mark else 0
        line = "".join(source.splitlines()[row : row + 1])
        cause = "indent with spaces, not tabs" if line.startswith("\t") else error.problem
        message = f"{path}, line {row + 1}: this is not valid YAML: {cause}, in {line!r:.80}"
        raise InputError(message) from None
    except yaml.YAMLError:
        raise InputError(f"{path}: this is not valid YAML: it holds control characters") from None


def _check_yaml_size(path: Path, events: Iterable[Any]) -> None:
    """Measure the document as its aliases would expand it, before anything is built."""
    import yaml

    total = 0
    sizes: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in events:
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, start = open_collections.pop()
            sizes[anchor] = total - start
        elif isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, total))
        total += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(open_collections) > MAX_YAML_DEPTH or total > MAX_YAML_VALUES:
            raise InputError(
                f"{path}, line {event.start_mark.line + 1}: YAML is limited to {MAX_YAML_DEPTH} "
                f"levels and {MAX_YAML_VALUES:,} values, aliases expanded"
            )
