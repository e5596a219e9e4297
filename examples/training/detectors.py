"""Two detectors on one small network. They differ only in their anchors, loss and decoding."""

import numpy as np
import torch
from torch import nn

import anchorcore as ac

STRIDES = (8, 16)


def create_block(in_channels, out_channels, stride=1):
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, 1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU())


class Network(nn.Module):
    """Gives box codes and class logits in the anchors' order: level, row, column, then shape."""

    def __init__(self, anchors_per_cell, code_width, class_count):
        super().__init__()
        self.widths = code_width, class_count
        shapes = (3, 16, 2), (16, 32, 2), (32, 64, 2), (64, 64)
        self.fine = nn.Sequential(*(create_block(*shape) for shape in shapes))
        self.coarse = nn.Sequential(create_block(64, 64, 2), create_block(64, 64))
        channel_count = anchors_per_cell * sum(self.widths)
        self.heads = nn.ModuleList(nn.Conv2d(64, channel_count, 3, 1, 1) for _ in STRIDES)

    def forward(self, pixels):
        fine = self.fine(pixels)
        levels = self.heads[0](fine), self.heads[1](self.coarse(fine))
        rows = [x.permute(0, 2, 3, 1).reshape(len(x), -1, sum(self.widths)) for x in levels]
        return torch.cat(rows, 1).split(self.widths, -1)


class SSD(Network):
    """Default boxes, matching by IoU, delta codes, and a softmax with hard negatives."""

    def __init__(self, size, class_count, object_sizes):
        super().__init__(4, 4, class_count + 1)
        self.background = class_count
        self.anchors = ac.anchors.ssd(
            size,
            convention="torchvision",
            scales=np.quantile(np.sqrt(object_sizes.prod(1)), [0.2, 0.7, 0.98]) / size,
            ratios=[2],
            strides=STRIDES,
            like=torch.empty(0),
        )
        self.coder = ac.coders.Delta(weights=(10, 10, 5, 5))

    def compute_loss(self, deltas, logits, objects):
        match = ac.assign.max_iou(
            self.anchors,
            objects.boxes,
            valid=objects.valid,
            ignore=objects.ignore,
            negative=0.5,
            rescue="first",
        )
        class_losses = ac.losses.compute_class_loss(
            logits,
            match,
            objects.labels,
            kind="softmax",
            background=self.background,
            reduction="anchor",
        )
        box_loss = ac.losses.compute_box_loss(
            deltas, match, objects.boxes, kind="smooth_l1", coder=self.coder
        )
        mined = ac.assign.hard_negatives(match, class_losses, at_least=3)
        return (class_losses[~mined.ignored].sum() + box_loss) / match.positive.sum().clamp(min=1)

    def decode_outputs(self, deltas, logits):
        return self.coder.decode(deltas, anchors=self.anchors), logits.softmax(-1)[..., :-1]


class YOLO(Network):
    """YOLOv8's head: points, a distribution for each side, and task-aligned assignment."""

    def __init__(self, size, class_count, _object_sizes, bins=6):
        super().__init__(1, 4 * bins, class_count)
        self.points = ac.anchors.points(size, STRIDES, like=torch.empty(0))
        self.coder = ac.coders.DFL(bins)
        for head in self.heads:
            nn.init.constant_(head.bias[4 * bins :], -4)  # most points are negatives

    def compute_loss(self, box_logits, class_logits, objects):
        loss = ac.losses.compute_yolo_loss(
            box_logits,
            class_logits,
            self.points,
            objects.boxes,
            objects.labels,
            valid=objects.valid,
            ignore=objects.ignore,
        )
        return 3 * loss.box + loss.classification + loss.distribution

    def decode_outputs(self, box_logits, class_logits):
        return self.coder.decode(box_logits, anchors=self.points), class_logits.sigmoid()
