"""YOLO: raw heads to boxes, and v5's targets."""

import numpy as np
import torch
from ultralytics.nn.modules.head import Detect

import anchorcore as ac
from benchmarks import inputs
from benchmarks.harness import Case, Peer, assert_close
from tests.yolo import dense

STRIDES, SIZE = (8, 16, 32), (640, 640)
COCO = np.reshape(
    [10, 13, 16, 30, 33, 23, 30, 61, 62, 45, 59, 119, 116, 90, 156, 198, 373, 326], (3, 3, 2)
).astype(np.float32)


def decode(batch):
    rng = np.random.default_rng(batch)
    levels = [rng.standard_normal((batch, 144, 640 // t, 640 // t), np.float32) for t in STRIDES]
    head, tensors = Detect(nc=80, ch=(16, 16, 16)).eval(), [torch.from_numpy(x) for x in levels]
    head.stride = torch.tensor(STRIDES, dtype=torch.float32)

    @torch.inference_mode()
    def theirs():
        flat = [x.flatten(2).split([64, 80], 1) for x in tensors]
        boxes, scores = (torch.cat(part, 2) for part in zip(*flat, strict=True))
        return head._inference({"boxes": boxes, "scores": scores, "feats": tensors})

    def same(ours, output):
        assert_close(ours[1], output.mT[..., 4:])
        np.testing.assert_allclose(
            ac.convert(ours[0], "xyxy", "cxcywh"), output.mT[..., :4], atol=1e-3
        )

    return Case(
        f"`yolo.decode`, v8, {batch} x 8,400 rows",
        lambda x: ac.yolo.decode(x, version="v8", strides=STRIDES),
        (levels,),
        {"ultralytics": Peer(theirs, same)},
    )


def v5_targets(batch, objects):
    anchors, boxes = (
        ac.yolo.AnchorSet(COCO, strides=STRIDES),
        inputs.generate_objects(batch, objects),
    )
    labels = np.random.default_rng(0).integers(80, size=(batch, objects))
    wh, *tensors = (torch.from_numpy(x) for x in (COCO, boxes, labels))

    def listed():
        return dense.v5_listed(torch, wh, STRIDES, SIZE, *tensors)

    def assign(x):
        return ac.yolo.assign_v5(anchors, x, image_size=SIZE)

    def same(targets, theirs):
        dense.assert_same_list(targets, *theirs)

    name = f"{batch} x {objects} objects"
    peer = Peer(listed, lambda chosen, theirs: same(chosen.targets(labels), theirs))
    yield Case(f"v5 assignment, {name}", assign, (boxes,), {"plain torch": peer}, 5)
    yield Case(
        f"v5 assignment and listed targets, {name}",
        lambda x, y: assign(x).targets(y),
        (boxes, labels),
        {"plain torch": Peer(listed, same)},
        5,
    )


def cases(data):
    yield decode(1)
    yield decode(16)
    for batch, objects in [(1, 7), (16, 20), (64, 200)]:
        yield from v5_targets(batch, objects)
