"""Generated shapes or labeled images, as batches for a square input."""

import functools

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps

import anchorcore as ac


class Dataset:
    """`labels`, and a function from an image's index to its Pillow image."""

    def __init__(self, labels, load_image, size):
        self.labels, self.resized, self.size = labels, labels.resized(size), size
        self._load_image = load_image
        self._get_pixels = functools.lru_cache(10_000)(self._load_letterboxed)

    def _load_letterboxed(self, index):
        letterbox = ac.Letterbox(image_size=self.labels.image_sizes[index], input_size=self.size)
        canvas = Image.new("RGB", (self.size, self.size), "gray")
        image = self._load_image(index).resize(letterbox.resized_wh)
        canvas.paste(image, (letterbox.left, letterbox.top))
        return np.asarray(canvas)

    def load_batch(self, indices):
        """Return ``(B, 3, size, size)`` pixels, with gray at 0, and the padded objects."""
        pixels = torch.from_numpy(np.stack([self._get_pixels(index) for index in indices]))
        pixels = pixels.permute(0, 3, 1, 2) / 128 - 1
        return pixels, self.resized.batch(indices, like=pixels)


def shift_batch(pixels, objects, rng):
    """Translate a batch by up to an eighth of its size."""
    size = pixels.shape[-1]
    dx, dy = rng.integers(-size // 8, size // 8 + 1, 2).tolist()
    shift = torch.tensor([dx, dy, dx, dy])
    boxes, ignore = (ac.clip(x + shift, size) for x in (objects.boxes, objects.ignore))
    valid = objects.valid & (ac.area(boxes) > ac.area(objects.boxes) / 2)
    pixels = torch.nn.functional.pad(pixels, (dx, -dx, dy, -dy))
    return pixels, objects._replace(boxes=boxes, ignore=ignore, valid=valid)


def read_dataset(labels_path, image_directory, size):
    labels = ac.read_labels(labels_path, images=image_directory)
    if missing_count := labels.image_paths.count(None):
        raise ValueError(
            f"{missing_count} of {labels.num_images} images were not found: give --images"
        )
    if labels.num_images < 5:
        raise ValueError(f"training and evaluation need at least 5 images, got {labels.num_images}")

    def load_image(index):
        with Image.open(labels.image_paths[index]) as image:
            return ImageOps.exif_transpose(image).convert("RGB")

    return Dataset(labels, load_image, size)


def generate_shapes(size, image_count=2000, height=96, width=128):
    """Draw up to four rectangles, ellipses and triangles, in any color, on each noisy image."""
    rng, image_boxes, image_labels = np.random.default_rng(0), [], []
    for _ in range(image_count):
        sides = rng.uniform(22, 48, (4, 1)) * rng.uniform(0.75, 1.33, (4, 2))
        corners = rng.random((4, 2)) * ([width, height] - sides)
        boxes = ac.convert(np.hstack([corners, sides]), "xywh", "xyxy").round()
        image_boxes.append(boxes[ac.nms(boxes, np.ones(4), 0.1)])
        image_labels.append(rng.integers(3, size=len(image_boxes[-1])))
    labels = ac.Labels(
        boxes=np.concatenate(image_boxes),
        labels=np.concatenate(image_labels),
        image_index=np.arange(image_count).repeat(list(map(len, image_boxes))),
        image_sizes=[(height, width)] * image_count,
        class_names=["rectangle", "ellipse", "triangle"],
    )

    def draw_image(index):
        rng = np.random.default_rng(index)
        image = Image.fromarray(rng.integers(0, 100, (height, width, 3), np.uint8))
        draw = ImageDraw.Draw(image)
        # Pillow's corners are the first and last pixels inside.
        for label, box in zip(image_labels[index], image_boxes[index] - [0, 0, 1, 1], strict=True):
            (x1, y1, x2, y2), color = box.tolist(), tuple(rng.integers(70, 256, 3).tolist())
            if label == 2:
                draw.polygon([(x1, y2), (x2, y2), ((x1 + x2) / 2, y1)], color)
            else:
                (draw.ellipse if label else draw.rectangle)([x1, y1, x2, y2], color)
        return image

    return Dataset(labels, draw_image, size)
