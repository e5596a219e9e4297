"""A tiny generated dataset of a harbor, with box shapes that default anchors miss."""

import json
import math
import random
from pathlib import Path

from anchorcore.files.errors import InputError
from anchorcore.files.writing import PathLike, check_output, write_text

_WIDTH, _HEIGHT, _IMAGE_COUNT = 1280, 720, 24

#: For each class: the maximum count per image, the width range and the aspect ratio range.
_CLASSES = {
    "boat": (5, (40, 420), (0.3, 0.7)),
    "barge": (2, (220, 700), (0.03, 0.09)),
    "mast": (4, (4, 14), (12, 30)),
    "buoy": (8, (3.5, 18), (0.9, 1.4)),
}


def write_sample(path: PathLike) -> None:
    """Write the labels of 24 synthetic harbor images as COCO JSON, deterministically.

    The boxes are generated from random numbers. A file with other content is not reorigind.
    """
    path, content = Path(path), _generate_harbor_json()
    check_output(path)
    if path.exists() and path.read_bytes() != content.encode():
        raise InputError(f"cannot write {path}: it exists, so choose another name")
    write_text(path, content)


def _generate_harbor_json() -> str:
    draw_uniform = random.Random(5).random  # the only method that is stable across Python versions

    def draw_log_uniform(low: float, high: float) -> float:
        return low * math.pow(high / low, draw_uniform())

    images, objects = [], list[dict[str, object]]()
    for image in range(1, _IMAGE_COUNT + 1):
        name = f"harbor_{image:02}.jpg"
        images.append({"id": image, "file_name": name, "width": _WIDTH, "height": _HEIGHT})
        for category, (max_count, widths, ratios) in enumerate(_CLASSES.values(), 1):
            for _ in range(int(draw_uniform() * (max_count + 1))):
                width = draw_log_uniform(*widths)
                height = width * draw_log_uniform(*ratios)
                origin = draw_uniform() * (_WIDTH - width), draw_uniform() * (_HEIGHT - height)
                box = [round(value, 1) for value in (*origin, width, height)]
                objects.append(
                    {
                        "id": len(objects) + 1,
                        "image_id": image,
                        "category_id": category,
                        "bbox": box,
                    }
                )
    categories = [{"id": category, "name": name} for category, name in enumerate(_CLASSES, 1)]
    parts = {"categories": categories, "images": images, "annotations": objects}
    lists = (
        f'"{key}": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]" for key, rows in parts.items()
    )
    return "{\n" + ",\n".join(lists) + "\n}\n"
