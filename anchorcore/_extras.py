"""Optional dependencies."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def require_extra(extra: str) -> Iterator[None]:
    """Re-raise a failed import inside the block with the command that installs `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f'this needs {error.name}: pip install "anchorcore[{extra}]"'
        raise ModuleNotFoundError(message, name=error.name) from None
