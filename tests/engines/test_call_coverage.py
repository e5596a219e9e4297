"""`fixed_shape.CALLS` reaches every public function, except those listed here with a reason."""

import fnmatch
import functools
import inspect
import sys

import anchorcore as ac
from tests.engines import fixed_shape
from tests.public_api import INTEGRATION_NAMES, MODULE_NAMES, get_public_members

#: Patterns of names below ``anchorcore``, by the reason that they are not traced.
EXEMPTIONS = {
    "the result's length depends on the data": """
        nms soft_nms fuse_boxes merge_boxes overlapping_pairs d2l.nms rotated.nms
        rotated.overlapping_pairs tiles.merge_detections yolo.Assignment.targets yolo.decode_masks
    """,
    "the array engine solves the linear assignment on the host": """
        assign.hungarian assign.solve_linear_assignment losses.compute_detr_loss
    """,
    "runs on the host": """
        Coverage.* Labels.* coverage fit_* read_* write_* files.* metrics.* plot.*
        d2l.bbox_to_rect d2l.set_figsize d2l.show_bboxes
    """,
    "is called outside the traced function": """
        bounded anchors.Anchors.to anchors.faster_rcnn anchors.fcos anchors.per_pixel
        anchors.points anchors.pyramid anchors.retinanet anchors.ssd d2l.multibox_prior
        rotated.anchors tiles.compute_tiles yolo.AnchorSet.in_* yolo.AnchorSet.on_image
        yolo.AnchorSet.rescaled
    """,
    "draws from its seed on the host": "assign.sample",
    "is a formula, which the engines call": "formulas.* rotated.formulas.*",
}


def get_code(member):
    match member:
        case property():
            member = member.fget
        case functools.cached_property():
            member = member.func
    return inspect.unwrap(member).__code__


@functools.cache
def find_unreached_names():
    """Run all calls, and return the names of the public functions that none of them entered."""
    entered, inputs = set(), fixed_shape.create_inputs()
    sys.setprofile(lambda frame, _event, _argument: entered.add(frame.f_code))
    try:
        with ac.engine("array"):
            for name in fixed_shape.CALLS:
                fixed_shape.run_call(name, inputs)
    finally:
        sys.setprofile(None)
    return [
        name.removeprefix("anchorcore.")
        for module_name in MODULE_NAMES
        if module_name not in INTEGRATION_NAMES
        for name, member in get_public_members(module_name).items()
        if not inspect.isclass(member) and get_code(member) not in entered
    ]


PATTERNS = " ".join(EXEMPTIONS.values()).split()


def test_every_public_function_is_called_or_exempt():
    exempt = {name for x in PATTERNS for name in fnmatch.filter(find_unreached_names(), x)}
    assert sorted(set(find_unreached_names()) - exempt) == []


def test_every_exemption_matches_a_function_that_is_not_called():
    assert [x for x in PATTERNS if not fnmatch.filter(find_unreached_names(), x)] == []
