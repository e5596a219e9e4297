"""NMS, YOLO's post-processing, top-k selection and sampling."""

import torch
from torchvision import ops
from torchvision.models.detection._utils import BalancedPositiveNegativeSampler
from ultralytics.utils.nms import non_max_suppression

import anchorcore as ac
from benchmarks import inputs
from benchmarks.gpu_harness import Case
from benchmarks.suites.detection import create_output, select_with_torch


def create_nms_case(device, count):
    boxes, scores = (torch.from_numpy(x).to(device) for x in inputs.generate_clustered_boxes(count))
    boxes = boxes.round()  # so that torchvision's fused multiply-add decides no near-tie
    return Case(
        f"`nms`, {count:,} boxes",
        lambda: ac.nms(boxes, scores, 0.5),
        "torchvision",
        lambda: ops.nms(boxes, scores, 0.5),
        torch.equal,
        1,
    )


def create_varying_nms_case(device):
    """Give every call another number of boxes, as real images do."""
    boxes, scores = (torch.from_numpy(x).to(device) for x in inputs.generate_clustered_boxes(1000))
    boxes = boxes.round()

    def bind(nms):
        arguments = iter([(boxes[:count], scores[:count], 0.5) for count in range(1000, 900, -1)])
        return lambda: nms(*next(arguments))

    name = "`nms`, a new count from 900 to 1,000"
    return Case(name, bind(ac.nms), "torchvision", bind(ops.nms), torch.equal, 1)


def have_equal_scores(found, images):
    pairs = zip(found, images, strict=True)
    return all(torch.equal(ours.scores, rows[:, 4]) for ours, rows in pairs)


def create_detect_case(device, image_count, floor, oriented=False):
    output = torch.from_numpy(create_output(image_count, 10)).to(device)
    options = {"version": "v8", "num_classes": 80}
    if oriented:
        output = torch.cat([output, torch.full_like(output[:, :1], 0.5)], 1)
        options |= {"oriented": True, "kind": "probiou"}

    def includes_peer_scores(found, images):  # the peer also lets suppressed boxes suppress
        pairs = zip(found, images, strict=True)
        return all(torch.isin(rows[:, 4], ours.scores).all() for ours, rows in pairs)

    peer_input = output.clone()  # the peer may convert boxes in place
    expected = non_max_suppression(peer_input, nc=80, rotated=oriented, max_time_img=9)
    agree = includes_peer_scores if oriented else have_equal_scores
    return Case(
        f"`yolo.detect`, {tuple(output.shape)}" + ", oriented" * oriented,
        lambda: ac.yolo.detect(output, **options),
        "ultralytics",
        lambda: non_max_suppression(peer_input, nc=80, rotated=oriented, max_time_img=9),
        lambda found, _: agree(found, expected),
        floor,
    )


def create_top_k_case(device, row_count, class_count):
    generator = torch.Generator().manual_seed(0)
    boxes = torch.rand(1, row_count, 4, generator=generator).to(device)
    scores = torch.randn(1, row_count, class_count, generator=generator).to(device)
    return Case(
        f"`select_top_k`, 300 of {row_count:,} x {class_count}",
        lambda: ac.select_top_k(boxes, scores, count=300),
        "`topk` and `gather`",
        lambda: select_with_torch(boxes, scores, 300),
        lambda found, expected: torch.equal(found.scores, expected[1]),
    )


def create_sampling_case(device):
    size = 800, 1344
    boxes = torch.from_numpy(inputs.generate_objects(2, 20, image_size=size)).to(device)
    anchors = ac.anchors.retinanet(size, convention="torchvision", like=boxes)
    match, sampler = ac.assign.max_iou(anchors, boxes), BalancedPositiveNegativeSampler(256, 0.5)
    labels, seeds = list(match.positive.long() - match.ignored.long()), iter(range(10**9))
    return Case(
        f"`sample`, 2 x {len(anchors):,} anchors",
        lambda: ac.assign.sample(match, seed=next(seeds)),
        "torchvision",
        lambda: sampler(labels),
        lambda ours, masks: ours.positive.sum() == sum(masks[0]).sum(),
    )


def cases(device):
    for count in (300, 1000, 5000, 30_000):
        yield create_nms_case(device, count)
    yield create_varying_nms_case(device)
    yield create_detect_case(device, 1, 2)
    yield create_detect_case(device, 32, 10)
    yield create_detect_case(device, 1, 1, oriented=True)
    yield create_top_k_case(device, 300, 91)
    yield create_top_k_case(device, 8400, 80)
    yield create_sampling_case(device)
