"""Users' formulas: traced on each call, and accepted alike by every engine."""

import numpy as np
import pytest

import anchorcore as ac
from anchorcore import formulas
from anchorcore_backends.compiler.graphs import bind_formula
from tests.engines.test_map import backend  # noqa: F401

A, B = [[0, 0, 4, 3]], [[1, 0, 5, 3]]


class PowerIou:
    alpha = 1

    def __call__(self, xp, a, b):
        return formulas.iou(xp, a, b) ** self.alpha


def test_a_changed_attribute_changes_the_result(backend):  # noqa: F811
    overlap, a, b = PowerIou(), backend.floats(A), backend.floats(B)
    boxes, scores = backend.floats(A + B), backend.floats([0.9, 0.8])
    for overlap.alpha, expected in (1, 0.6), (3, 0.216):
        backend.assert_close(ac.iou(a, b, kind=overlap), [[expected]])
        backend.assert_close(ac.aligned_iou(a, b, kind=overlap), [expected])
        backend.assert_close(ac.iou_loss(a, b, kind=overlap, reduction="sum"), 1 - expected)
        backend.assert_close(ac.overlapping_pairs(a, b, kind=overlap).values, [expected])
        assert ac.nms(boxes, scores, 0.5, kind=overlap).shape == (1 + (expected < 0.5),)


def test_a_coder_reads_its_closure_on_each_call(backend):  # noqa: F811
    coder = ac.coders.Coder(
        lambda xp, box, anchor: tuple(x * scale for x in box),
        lambda xp, code, anchor: tuple(x / scale for x in code),
    )
    boxes = backend.floats(B)
    for scale in (2.0, 4.0):
        backend.assert_close(coder.encode(boxes, anchors=boxes), np.multiply(B, scale))
        backend.assert_close(coder.decode(boxes, anchors=boxes), np.divide(B, scale))


def test_a_changed_constant_keeps_the_compiled_graph():
    overlap, graphs = PowerIou(), set()
    for overlap.alpha in (2.5, 3, 7.25):
        graphs.add(bind_formula(overlap, (4, 4)).graph)
    assert len(graphs) == 1


FORMULAS = {
    "where_of_numbers": (lambda xp, a, b: xp.where(a[2] < b[2], 1.0, 0.0), 1),
    "where_of_integers": (lambda xp, a, b: xp.where(a[2] < b[2], 2, 0) * b[3], 6),
    "boolean_factor": (lambda xp, a, b: (b[2] > 4) * a[3], 3),
    "boolean_sum": (lambda xp, a, b: (b[2] > 4) + (a[2] > 1) + 0.5, 2.5),
    "boolean_result": (lambda xp, a, b: (a[2] < b[2]) ^ (a[3] < b[3]), 1),
    "floor_division": (lambda xp, a, b: b[2] // 2 + -a[2] // b[3], 0),
    "remainder": (lambda xp, a, b: -b[2] % a[3], 1),
    "numpy_scalar": (lambda xp, a, b: np.float64(0.5) * a[2] + xp.sqrt(4.0) * b[0], 4),
    "one_row_only": (lambda xp, a, b: a[2] * 2, 8),
    "constant": (lambda xp, a, b: 0.25, 0.25),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_every_engine_accepts_the_formula(backend, name):  # noqa: F811
    (formula, expected), a, b = FORMULAS[name], backend.floats(A * 2), backend.floats(B * 3)
    matrix = ac.iou(a, b, kind=formula)
    assert matrix.dtype == a.dtype
    backend.assert_close(matrix, np.full((2, 3), expected))
    backend.assert_close(ac.aligned_iou(a, b[:2, :], kind=formula), [expected] * 2)
