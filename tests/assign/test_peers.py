"""The recipes of the migration guide against torchvision and ultralytics, at uneven sizes."""

import types

import numpy as np
import pytest

import anchorcore as ac
from tests.strategies import random_boxes

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow


def create_objects(size, *shape):
    boxes = random_boxes(
        np.random.default_rng(0), *shape, extent=min(size), largest=min(size) / 1.5
    )
    return torch.from_numpy(boxes) + torch.tensor([0, 0, 2, 2])


def generate_torchvision_anchors(generator, size, strides):
    features = [torch.empty(0, 0, *(-(-side // stride) for side in size)) for stride in strides]
    images = types.SimpleNamespace(tensors=torch.empty(0, 0, *size), image_sizes=[size])
    return generator(images, features)[0], [x.shape[2] * x.shape[3] for x in features]


@pytest.mark.parametrize("size", [(800, 1216), (301, 437)], ids=str)
def test_fcos_recipe_matches_torchvision(size):
    fcos = pytest.importorskip("torchvision.models.detection.fcos")
    strides, boxes = (8, 16, 32, 64, 128), create_objects(size, 30)
    generator = fcos.AnchorGenerator([(x,) for x in strides], [(1.0,)] * 5)
    anchors, counts = generate_torchvision_anchors(generator, size, strides)
    head = types.SimpleNamespace(compute_loss=lambda *args: args[-1])
    model = types.SimpleNamespace(center_sampling_radius=1.5, head=head)
    (expected,) = fcos.FCOS.compute_loss(model, [{"boxes": boxes}], None, [anchors], counts)

    points = ac.anchors.fcos(size, convention="torchvision", like=boxes)
    match = ac.assign.fcos(points, boxes, rescue=False)
    assert torch.equal(points.boxes, anchors)
    assert torch.equal(match.index, expected)
    codes = fcos.det_utils.BoxLinearCoder().encode(anchors, boxes[expected])[match.positive]
    for unit in ("anchors", "strides"):
        coder = ac.coders.Distance(unit=unit)
        targets = match.targets(boxes, [0] * 30, coder=coder, background=-1)
        torch.testing.assert_close(targets.boxes[match.positive], codes)


@pytest.mark.parametrize(
    ("name", "first_stride", "thresholds"),
    [("retinanet", 8, (0.5, 0.4)), ("faster_rcnn", 4, (0.7, 0.3))],
)
def test_max_iou_recipes_match_torchvision(name, first_stride, thresholds):
    module, size = pytest.importorskip(f"torchvision.models.detection.{name}"), (301, 437)
    from torchvision.models.detection._utils import Matcher
    from torchvision.ops import box_iou

    strides, boxes = [first_stride << level for level in range(5)], create_objects(size, 30)
    anchors, _ = generate_torchvision_anchors(module._default_anchorgen(), size, strides)
    expected = Matcher(*thresholds, allow_low_quality_matches=True)(box_iou(boxes, anchors))
    grid = getattr(ac.anchors, name)(size, convention="torchvision", like=boxes)
    options = dict(zip(("positive", "negative"), thresholds, strict=True))
    match = ac.assign.max_iou(grid, boxes, rescue="anchor", **options)
    assert torch.equal(match.index.masked_fill(match.ignored, -2), expected)


@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize(("top_k", "max_positives"), [(10, None), (7, 1)])
def test_task_aligned_matches_ultralytics(rotated, top_k, max_positives):
    with np.printoptions():  # importing ultralytics changes them
        tal = pytest.importorskip("ultralytics.utils.tal")
    size, generator = (150, 203), torch.Generator().manual_seed(0)
    boxes, labels = create_objects(size, 2, 25), torch.randint(3, (2, 25), generator=generator)
    points = ac.anchors.points(size, [8, 16, 32], like=boxes)
    distances = 0.5 + 3 * torch.rand(2, len(points), 4, generator=generator)
    pred = ac.coders.Distance(unit="strides").decode(distances, anchors=points)
    logits = torch.randn(2, len(points), 3, generator=generator)
    if rotated:
        boxes, pred = ac.rotated.from_xyxy(boxes), ac.rotated.from_xyxy(pred)
        for rows in (boxes, pred):
            rows[..., 4] = torch.rand(rows.shape[:2], generator=generator)
    assigner = tal.RotatedTaskAlignedAssigner if rotated else tal.TaskAlignedAssigner
    _, expected_boxes, expected, *_ = assigner(top_k, 3, 0.5, 6.0, topk2=max_positives)(
        logits.sigmoid(), pred, points.centers, labels[..., None], boxes, torch.ones(2, 25, 1)
    )

    assign = ac.rotated.task_aligned if rotated else ac.assign.task_aligned
    options = {"top_k": top_k, "max_positives": max_positives, "from_logits": True}
    match = assign(points, boxes, labels, pred, logits, **options)
    torch.testing.assert_close(
        match.soft_targets(labels, num_classes=3), expected, atol=1e-4, rtol=1e-3
    )
    targets = match.targets(boxes, labels, coder=None, background=-1)
    assert torch.equal(targets.boxes[match.positive], expected_boxes[match.positive])
