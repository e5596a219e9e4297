"""The disk cache of compiled loops: one verified file for each loop, signature and target.

Numba's own cache does not serve: it ignores read-only directories, keys on paths, and loads files
without checking their content or owner.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import stat
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numba
from numba.core import compiler, serialize
from numba.misc.appdirs import user_cache_dir

PACKAGE_DIRECTORY = Path(__file__).parent / "__pycache__" / "loops"

_CHECKSUM_SIZE = hashlib.sha256().digest_size


@functools.cache
def list_cache_directories() -> tuple[Path, ...]:
    """Return the directories that are searched, in order of preference for writing."""
    if numba.config.CACHE_DIR:
        return (Path(numba.config.CACHE_DIR).absolute() / "anchorcore",)
    return Path(user_cache_dir("anchorcore", appauthor=False)), PACKAGE_DIRECTORY


def prepare_directory(directory: Path) -> None:
    """Create `directory`. Raise `OSError` if it is not writable, or other users can write to it."""
    directory.mkdir(0o755, parents=True, exist_ok=True)
    if not _is_trusted(directory.stat()):
        raise PermissionError(f"other users can write to {directory}")
    with tempfile.TemporaryFile(dir=directory):
        pass


@functools.cache
def find_output_directory() -> Path | None:
    """Return the first usable cache directory, else a temporary one, else None."""
    for directory in list_cache_directories():
        with contextlib.suppress(OSError):
            prepare_directory(directory)
            return directory
    with contextlib.suppress(OSError):
        _temporary_directories.append(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        return Path(_temporary_directories[0].name)
    return None


_temporary_directories: list[tempfile.TemporaryDirectory[str]] = []  # removed at exit


def _is_trusted(status: os.stat_result) -> bool:
    """Tell whether only this user, root or the owner of the package's source can modify a file."""
    if not hasattr(os, "geteuid"):  # Windows has no permission bits
        return True
    owners = os.geteuid(), 0, Path(__file__).stat().st_uid
    return status.st_uid in owners and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


@functools.cache
def _warn_untrusted(directory: Path) -> None:
    warnings.warn(
        f"ignoring compiled loops in {directory}, because other users can modify them. Remove "
        "their write permission, or set NUMBA_CACHE_DIR to a private directory",
        stacklevel=2,
    )


class CacheEntry:
    """One compiled loop on disk: a checksum, then Numba's serialized compile result."""

    def __init__(self, file_name: str) -> None:
        self.file_name = file_name

    def read_payload(self) -> bytes | None:
        """Return the content of the first intact and trusted copy, or None."""
        temporary = [Path(directory.name) for directory in _temporary_directories]
        for directory in (*list_cache_directories(), *temporary):
            with contextlib.suppress(OSError), (directory / self.file_name).open("rb") as file:
                if not _is_trusted(directory.stat()) or not _is_trusted(os.fstat(file.fileno())):
                    _warn_untrusted(directory)
                    continue
                checksum, payload = file.read(_CHECKSUM_SIZE), file.read()
                if checksum == self._compute_checksum(payload):
                    return payload
        return None

    def write_payload(self, payload: bytes, directory: Path) -> None:
        """Replace the copy in `directory` atomically."""
        descriptor, name = tempfile.mkstemp(dir=directory, suffix=".tmp")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(self._compute_checksum(payload) + payload)
            Path(name).chmod(0o644)
            Path(name).replace(directory / self.file_name)
        finally:
            Path(name).unlink(missing_ok=True)

    def _compute_checksum(self, payload: bytes) -> bytes:
        return hashlib.sha256(self.file_name.encode() + payload).digest()


# These two functions use private methods of Numba, as its own cache does.


def serialize_overload(dispatcher: Any) -> bytes:
    """Return the machine code and metadata of a dispatcher's only overload."""
    (result,) = dispatcher.overloads.values()
    if result.library.has_dynamic_globals:
        raise TypeError(f"{dispatcher} embeds addresses of this process, so it cannot be cached")
    return bytes(serialize.dumps(result._reduce()))


def restore_overload(dispatcher: Any, payload: bytes) -> None:
    """Add the overload that `serialize_overload` returned to `dispatcher`."""
    context = dispatcher.targetctx
    context.refresh()
    dispatcher.add_overload(compiler.CompileResult._rebuild(context, *pickle.loads(payload)))
