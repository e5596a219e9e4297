"""Suppression under torch's compiler, function transforms and exporter."""

import numpy as np
import pytest

import anchorcore as ac
from tests import strategies

torch = pytest.importorskip("torch")

CALLS = {
    "nms": lambda boxes, scores: [ac.nms(boxes, scores, 0.3, labels=scores > 0.5)],
    "rotated.nms": lambda boxes, scores: [ac.rotated.nms(ac.rotated.from_xyxy(boxes), scores, 0.3)],
    "soft_nms": lambda boxes, scores: ac.soft_nms(boxes, scores, method="linear"),
    "matrix_nms": lambda boxes, scores: ac.matrix_nms(boxes, scores, method="linear"),
    "fuse_boxes": lambda boxes, scores: ac.fuse_boxes([boxes], [scores], 0.3)[:2],
    "merge_boxes": lambda boxes, scores: ac.merge_boxes(boxes, scores)[:2],
    "indexing": lambda boxes, scores: [pad_detections(boxes, scores)[0].boxes],
    "iteration": lambda boxes, scores: [image.index for image in pad_detections(boxes, scores)],
    "sample": lambda boxes, _: [
        ac.assign.sample(ac.assign.max_iou(boxes, boxes[:2]), seed=1, count=9).ignored
    ],
}


def pad_detections(boxes, scores):
    index = torch.arange(len(scores) - 3, -3, -1).clamp(min=-1)[None]
    return ac.Detections(boxes[None], scores[None], index, index)


def create_inputs():
    rng = np.random.default_rng(0)
    return torch.from_numpy(strategies.random_boxes(rng, 40)), torch.from_numpy(rng.random(40, "f"))


def add_preprocessing(call):
    """Update the inputs through a view first, as a detector's post-processing does."""

    def run(boxes, scores):
        boxes = boxes.clone()
        boxes[:, 2:] += 3
        return [x + 0 for x in call(boxes, scores * 1)]

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_plain_compile_gives_eager_result(name):
    torch.compiler.reset()
    run = add_preprocessing(CALLS[name])
    compiled = torch.compile(run, backend="eager")
    torch.testing.assert_close(compiled(*create_inputs()), run(*create_inputs()))


@pytest.mark.parametrize("name", CALLS)
def test_functionalize_gives_eager_result(name):
    run = add_preprocessing(CALLS[name])
    functional = torch.func.functionalize(run)
    torch.testing.assert_close(functional(*create_inputs()), run(*create_inputs()))


class PostProcessing(torch.nn.Module):
    def forward(self, boxes, scores):
        found = ac.detect(boxes, scores, iou_threshold=0.2, max_detections=20, min_size=4)
        best = ac.select_top_k(boxes, scores, count=7)
        return *vars(found).values(), *vars(best).values()


@pytest.mark.slow
def test_exported_detect_gives_eager_result_for_tied_scores():
    rng = np.random.default_rng(0)
    boxes = torch.from_numpy(strategies.random_boxes(rng, 2, 60))
    scores = torch.from_numpy(rng.random((2, 60, 3), np.float32).round(1))
    example = torch.zeros_like(boxes), torch.zeros_like(scores)
    exported = torch.export.export(PostProcessing(), example).module()
    torch.testing.assert_close(exported(boxes, scores), PostProcessing()(boxes, scores))
