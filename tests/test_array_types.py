"""Array subclasses whose metadata changes what their numbers mean are never misread."""

import numpy as np
import pytest

import anchorcore as ac

FUNCTIONS = {
    "area": ac.area,
    "iou": lambda x: ac.iou(x, x),
    "nms": lambda x: ac.nms(x, [1], 0.5),
    "max_iou": lambda x: ac.assign.max_iou([[0, 0, 9, 9]], [x]),
    "ignore": lambda x: ac.assign.max_iou(x + 0, x + 0, ignore=x),
    "encode": lambda x: ac.coders.Distance(unit="pixels").encode(x, anchors=[9, 9]),
}


def create_boxes(box_format):
    tv_tensors = pytest.importorskip("torchvision.tv_tensors")
    return tv_tensors.BoundingBoxes([[10.0, 10, 20, 20]], format=box_format, canvas_size=(64, 64))


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize("box_format", ["XYWH", "CXCYWH"])
def test_torchvision_boxes_that_are_not_corners_are_refused(name, box_format):
    with pytest.raises(ValueError, match=f"has torchvision's format {box_format}"):
        FUNCTIONS[name](create_boxes(box_format))


def test_torchvision_corners_are_read_as_a_plain_tensor():
    area = ac.area(create_boxes("XYXY"))
    assert (type(area).__name__, area.tolist()) == ("Tensor", [100])


def test_convert_takes_torchvision_boxes_in_the_format_that_src_names():
    assert ac.convert(create_boxes("XYWH"), "xywh", "xyxy").tolist() == [[10, 10, 30, 30]]
    with pytest.raises(ValueError, match="format CXCYWH"):
        ac.convert(create_boxes("CXCYWH"), "xywh", "xyxy")
    with pytest.raises(ValueError, match="format XYXY"):
        ac.convert(create_boxes("XYXY"), "xywh", "xyxy")


def test_masked_entries_are_refused():
    boxes = np.ma.masked_array([[0.0, 0, 2, 3]], mask=False)
    assert ac.area(boxes).tolist() == [6]
    boxes[0, 2] = np.ma.masked
    with pytest.raises(ValueError, match="boxes has masked entries"):
        ac.area(boxes)
