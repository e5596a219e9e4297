"""torchvision's detectors on a tiny backbone, and random batches."""

import collections

import pytest

torch = pytest.importorskip("torch")
torchvision = pytest.importorskip("torchvision")
detection = torchvision.models.detection

CLASS_COUNT, CHANNELS = 4, 32
NAMES = ["retinanet", "retinanet_v2", "fcos", "ssd", "ssdlite", "faster_rcnn"]


class Backbone(torch.nn.Module):
    """Gives feature maps at strides 8, 16 and 32."""

    def __init__(self):
        super().__init__()
        self.out_channels = CHANNELS
        shapes = (3, 8), (CHANNELS, 2), (CHANNELS, 2)
        self.stages = torch.nn.ModuleList(torch.nn.Conv2d(n, CHANNELS, k, k) for n, k in shapes)

    def forward(self, x):
        features = collections.OrderedDict()
        for level, stage in enumerate(self.stages):
            features[str(level)] = x = stage(x).tanh()
        return features


def create_ssd(is_lite, **options):
    generator = detection.anchor_utils.DefaultBoxGenerator([[2]] * 3)
    shapes = [CHANNELS] * 3, generator.num_anchors_per_location(), CLASS_COUNT
    head = detection.ssd.SSDHead(*shapes)
    if is_lite:
        head = detection.ssdlite.SSDLiteHead(*shapes, torch.nn.BatchNorm2d)
    return detection.ssd.SSD(Backbone(), generator, (128, 96), CLASS_COUNT, head=head, **options)


def create_model(name):
    """Return a model whose limits on candidates and detections all take effect."""
    torch.manual_seed(0)
    create_anchors = detection.anchor_utils.AnchorGenerator
    anchors = create_anchors(((16, 24), (32, 48), (64, 96)), ((0.5, 1, 2),) * 3)
    sizes, limits = (
        {"min_size": 96, "max_size": 160},
        {"topk_candidates": 30, "detections_per_img": 25},
    )
    if name.startswith("retinanet"):
        model = detection.RetinaNet(
            Backbone(), CLASS_COUNT, anchor_generator=anchors, **sizes, **limits
        )
        model.head.regression_head._loss_type = "giou" if name.endswith("v2") else "l1"
    elif name == "fcos":
        anchors = create_anchors(((8,), (16,), (32,)), ((1.0,),) * 3)
        model = detection.FCOS(Backbone(), CLASS_COUNT, anchor_generator=anchors, **sizes, **limits)
    elif name.startswith("ssd"):
        model = create_ssd(name == "ssdlite", **limits)
    else:
        model = detection.FasterRCNN(
            Backbone(),
            rpn_anchor_generator=anchors,
            box_roi_pool=torchvision.ops.MultiScaleRoIAlign(["0", "1", "2"], 2, 2),
            box_head=detection.faster_rcnn.TwoMLPHead(4 * CHANNELS, 16),
            box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, CLASS_COUNT),
            box_batch_size_per_image=32,
            box_detections_per_img=25,
            **{f"rpn_pre_nms_top_n_{mode}": 40 for mode in ("train", "test")},
            **{f"rpn_post_nms_top_n_{mode}": 60 for mode in ("train", "test")},
            **sizes,
        )
    for module in model.modules():  # the default initialization gives nearly equal scores
        if isinstance(module, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(module.weight)
    return model


def create_batch(object_counts, device="cpu"):
    """Return images of different shapes, and their targets."""
    generator, images, targets = torch.Generator().manual_seed(1), [], []
    for index, count in enumerate(object_counts):
        images.append(torch.rand(3, 100 - 7 * index, 150, generator=generator).to(device))
        uniform = torch.rand(count, 4, generator=generator)
        corners = uniform[:, :2] * torch.tensor([90, 30])
        boxes = torch.cat([corners, corners + 6 + 50 * uniform[:, 2:]], 1)
        labels = torch.randint(1, CLASS_COUNT, (count,), generator=generator)
        targets.append({"boxes": boxes.to(device), "labels": labels.to(device)})
    return images, targets
