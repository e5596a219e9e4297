"""Run by scripts/check-install, where only the required dependencies are installed."""

import importlib.resources

import numpy as np

import anchorcore as ac


def main():
    anchors = ac.anchors.retinanet((320, 480), convention="torchvision")
    boxes, labels = np.float32([[[40, 60, 200, 220], [300, 100, 380, 260]]]), [[0, 1]]
    coder = ac.coders.Delta(weights=(1, 1, 1, 1))
    targets = ac.assign.max_iou(anchors, boxes).targets(boxes, labels, coder=coder, background=-1)
    scores = (targets.labels[..., None] == [0, 1]).astype(np.float32)
    (found,) = ac.detect(coder.decode(targets.boxes, anchors=anchors), scores)
    np.testing.assert_allclose(found.boxes[np.argsort(found.labels)], boxes[0], atol=1e-3)

    for package in ("anchorcore", "anchorcore_backends"):
        assert (importlib.resources.files(package) / "py.typed").is_file()
    with np.testing.assert_raises_regex(ModuleNotFoundError, r"anchorcore\[plot\]"):
        ac.plot.boxes(np.zeros((9, 9, 3)), boxes[0])
    print("the bare install works")


if __name__ == "__main__":
    main()
