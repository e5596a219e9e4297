"""The code or config text that puts a detector's anchors into its framework."""

from typing import NamedTuple

from anchorcore.cli.anchor_fitting import get_anchor_values
from anchorcore.cli.detectors import PRESETS, Detector
from anchorcore.files import format_anchors
from anchorcore.yolo.anchor_set import AnchorSet

_ANCHOR_FREE_MODELS = (
    "The models of the ultralytics package (YOLOv5u, YOLOv8 and later) are anchor-free and "
    "ignore them."
)


class Snippet(NamedTuple):
    """Text to paste."""

    title: str
    text: str
    compatibility: str  # says which detectors can use the anchors


class _Model(NamedTuple):
    """The names that the frameworks use for one detector."""

    display_name: str
    torchvision_class: str
    torchvision_builder: str
    torchvision_prefix: str  # of the anchor and threshold keywords
    mmdet_head: str
    detectron2_section: str


_MODELS = {
    "retinanet": _Model(
        "RetinaNet", "RetinaNet", "retinanet_resnet50_fpn", "", "bbox_head", "RETINANET"
    ),
    "faster-rcnn": _Model(
        "Faster R-CNN", "FasterRCNN", "fasterrcnn_resnet50_fpn", "rpn_", "rpn_head", "RPN"
    ),
}


def create_snippet(detector: Detector, class_count: int) -> Snippet:
    """Return the snippet for a detector with YOLO anchors or a pyramid."""
    if isinstance(detector.anchors, AnchorSet):
        return _create_yolo_snippet(detector, detector.anchors)
    model = _MODELS[detector.name if detector.name in _MODELS else "retinanet"]
    if detector.convention == "mmdet":
        title, lines = (
            "For an mmdet config that inherits from another",
            _format_mmdet(detector, model),
        )
    elif detector.convention == "detectron2":
        title, lines = "For a detectron2 config", _format_detectron2(detector, model)
    else:
        title, lines = "For torchvision", _format_torchvision(detector, model, class_count)
    compatibility = (
        f"These anchors are for {detector.convention}'s {model.display_name} at "
        f"{detector.format_input()}."
    )
    return Snippet(title, "\n".join(lines), compatibility)


def _create_yolo_snippet(detector: Detector, anchors: AnchorSet) -> Snippet:
    suffix = detector.file.suffix.lower() if detector.file else None
    is_darknet = detector.assigner == "yolov3"
    users = "darknet's YOLOv3 and YOLOv4" if is_darknet else "YOLOv5's own repository and YOLOv7"
    compatibility = f"These anchors are for {users}. {_ANCHOR_FREE_MODELS}"
    if suffix == ".cfg" or (suffix is None and is_darknet):
        title, text = "For each [yolo] section of a darknet cfg", format_anchors(anchors, "darknet")
    elif suffix in (None, ".yaml", ".yml") and len(set(map(len, anchors.masks))) == 1:
        title, text = "For a YOLOv5 model's YAML", format_anchors(anchors, "yolov5")
    else:
        title, text = "Widths and heights", format_anchors(anchors, "list")
    return Snippet(title, text, compatibility)


def _format_mmdet(detector: Detector, model: _Model) -> list[str]:
    values = get_anchor_values(detector)
    thresholds = ", ".join(
        f"{key}_iou_thr={detector.options[option]}"
        for key, option in (("pos", "positive"), ("neg", "negative"))
    )
    train_config = f"assigner=dict({thresholds})"
    if model.mmdet_head == "rpn_head":
        train_config = f"rpn=dict({train_config})"
    return [
        "model = dict(",
        f"    {model.mmdet_head}=dict(",
        "        anchor_generator=dict(",
        "            _delete_=True,",
        '            type="AnchorGenerator",',
        *(f"            {key}={values[key]}," for key in ("strides", "scales", "ratios")),
        "        ),",
        "    ),",
        f"    train_cfg=dict({train_config}),",
        ")",
    ]


def _format_detectron2(detector: Detector, model: _Model) -> list[str]:
    values, options = get_anchor_values(detector), detector.options
    short_side, long_side = sorted(detector.size)
    return [
        "MODEL:",
        "  ANCHOR_GENERATOR:",
        "    SIZES:",
        *(f"      - {row}" for row in values["sizes"]),
        f"    ASPECT_RATIOS: [{values['ratios']}]",
        f"  {model.detectron2_section}:",
        f"    IOU_THRESHOLDS: [{options['negative']}, {options['positive']}]",
        "INPUT:",
        f"  MIN_SIZE_TRAIN: [{short_side}]",
        f"  MIN_SIZE_TEST: {short_side}",
        f"  MAX_SIZE_TRAIN: {long_side}",
        f"  MAX_SIZE_TEST: {long_side}",
    ]


def _format_torchvision(detector: Detector, model: _Model, class_count: int) -> list[str]:
    """Format a whole constructor call, since torchvision ignores unknown keywords silently."""
    values, prefix = get_anchor_values(detector), model.torchvision_prefix
    arguments = [
        f"num_classes={class_count + 1},  # including the background",
        f"{prefix}anchor_generator=anchor_generator,",
        f"{prefix}fg_iou_thresh={detector.options['positive']},",
        f"{prefix}bg_iou_thresh={detector.options['negative']},",
        f"min_size={min(detector.size)},",
        f"max_size={max(detector.size)},",
    ]
    if detector.resize == "stretch":
        arguments.append(f"fixed_size=({detector.size.width}, {detector.size.height}),")
    default_pyramid = PRESETS[detector.name].pyramid
    if default_pyramid and values["strides"] == list(default_pyramid.strides):
        constructor = model.torchvision_builder
        weights = 'weights_backbone=None,  # "DEFAULT" downloads ImageNet weights'
        call = [f"model = {constructor}(", *(f"    {x}" for x in [weights, *arguments]), ")"]
    else:
        constructor = model.torchvision_class
        call = [
            f"def create_model(backbone):  # with strides {values['strides']}",
            f"    return {constructor}(",
            *(f"        {x}" for x in ["backbone,", *arguments]),
            "    )",
        ]
    return [
        f"from torchvision.models.detection import {constructor}",
        "from torchvision.models.detection.anchor_utils import AnchorGenerator",
        "",
        "anchor_generator = AnchorGenerator(",
        "    sizes=(",
        *(f"        {tuple(row)}," for row in values["sizes"]),
        "    ),",
        f"    aspect_ratios=({tuple(values['ratios'])},) * {len(values['sizes'])},",
        ")",
        *call,
    ]
