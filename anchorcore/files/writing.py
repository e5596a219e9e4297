"""Atomic file output."""

import os
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path

from anchorcore.files.errors import InputError

type PathLike = str | os.PathLike[str]


def check_output(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Raise `InputError` if `path` cannot be a regular file, or is an alias of one of `inputs`.

    `write_text` checks the same. Call this before long work, to fail early.
    """
    path = Path(path)
    if not path.exists():
        if not path.parent.is_dir():
            raise InputError(f"cannot write {path}: there is no directory {path.parent}")
    elif not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")
    elif any(Path(source).exists() and path.samefile(source) for source in inputs):
        raise InputError(f"cannot write {path}: it is one of the inputs, so choose another name")


def write_text(path: PathLike, text: str, *, inputs: Iterable[PathLike] = ()) -> None:
    """Write UTF-8 `text` atomically: after any failure, `path` is unchanged.

    A file that exists keeps its permissions, and a link stays a link. None of `inputs`, such as
    `Labels.sources`, is ever replaced.
    """
    check_output(path, inputs)
    target = Path(path).resolve()
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with temporary_path.open(
            "x", encoding="utf-8", errors="backslashreplace", newline=""
        ) as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    finally:
        temporary_path.unlink(missing_ok=True)
