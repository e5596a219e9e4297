import io

import pytest
from PIL import Image


@pytest.fixture
def write_files(tmp_path):
    """Write files from a mapping of names to text, bytes, or an image's (height, width)."""

    def write_files(files):
        for name, content in files.items():
            path = tmp_path / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(content, tuple):
                Image.new("L", content[::-1]).save(buffer := io.BytesIO(), "JPEG")
                content = buffer.getvalue()
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / next(iter(files))

    return write_files
