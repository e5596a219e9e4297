"""The distances from a point to a rotated box's sides, and its angle: oriented YOLO and FCOS."""

from anchorcore import coders
from anchorcore.coders.distance import decode_distances, encode_distances
from anchorcore.formulas import around, center_and_size, center_offset
from anchorcore.rotated.formulas import heading, into_frame, out_of_frame
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Row


class Distance(coders.Distance):
    """Codes a rotated box as ``(left, top, right, bottom, angle)``.

    The distances go from the anchor's center to the box's sides, along the box's own axes. The
    angle is the box's, in radians.

    Args:
        unit: As in `anchorcore.coders.Distance`. The anchors are upright.
        max_distance: If given, encoding limits the distances to between 0 and this many units.

    Examples:
        >>> coder = ac.rotated.Distance(unit="pixels")
        >>> coder.encode([8, 10, 12, 4, np.pi / 2], anchors=[8, 8]).round(2)
        array([4.  , 2.  , 8.  , 2.  , 1.57])
    """

    box_width = 5

    @staticmethod
    def _get_frame_formulas() -> tuple[Formula, Formula]:
        return encode_rotated_distances, decode_rotated_distances


class DFL(Distance, coders.DFL):
    """Codes the four distances of `Distance` as distributions, as `anchorcore.coders.DFL` does.

    `decode` takes ``4 * bins`` logits and then the angle. `encode` gives five columns, of which
    `bin_targets` takes the first four.

    Args:
        bins: 16 for YOLOv8 and YOLO11. From 2 to 256.
        unit: As in `Distance`.

    Examples:
        >>> points = ac.anchors.points((16, 16), [16])
        >>> ac.rotated.DFL(4).decode([[0] * 16 + [0.5]], anchors=points)
        array([[ 8. ,  8. , 48. , 48. ,  0.5]], dtype=float32)
    """


def encode_rotated_distances(xp: Namespace, box: Row, frame: Row, *limits: Column) -> Row:
    """Return the distances in a `frame` ``(x, y, unit_x, unit_y)``, and the angle."""
    (center_x, center_y, width, height, angle), (x, y, unit_x, unit_y, *anchor) = box, frame
    if anchor:  # (x, y) is its rounded center
        offset = center_offset((center_x, center_y) * 2, tuple(anchor))
    else:
        offset = center_x - x, center_y - y
    offset = into_frame(offset, heading(xp, box))
    upright_box = around(offset[0], offset[1], width, height)
    return *encode_distances(xp, upright_box, (0.0, 0.0, unit_x, unit_y), *limits), angle


def decode_rotated_distances(xp: Namespace, code: Row, frame: Row, *_limits: Column) -> Row:
    """Invert `encode_rotated_distances`."""
    (*distances, angle), (x, y, unit_x, unit_y, *_anchor) = code, frame
    upright_box = decode_distances(xp, tuple(distances), (0.0, 0.0, unit_x, unit_y))
    *offset, width, height = center_and_size(upright_box)
    offset_x, offset_y = out_of_frame(tuple(offset), heading(xp, code))
    return x + offset_x, y + offset_y, width, height, angle
