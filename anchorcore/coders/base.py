"""The base class of coders."""

from collections.abc import Sequence
from typing import ClassVar

from anchorcore import _checks as check
from anchorcore.anchors.grid import Anchors, get_anchor_boxes
from anchorcore_backends.arrays import Array, as_float_operands
from anchorcore_backends.compiler.formula import Formula
from anchorcore_backends.compiler.graphs import bind_formula
from anchorcore_backends.primitives import map_rows


class Coder:
    """Turns boxes into what a network predicts for each anchor, and back.

    A coder is two formulas. Both get a row, its anchor, and then `params`.

    Args:
        encode: ``encode(xp, box, anchor, *params)`` returns the code's columns.
        decode: ``decode(xp, code, anchor, *params)`` returns the box's.
        params: Numbers that the formulas need. Changing them does not recompile.
        code_width: The number of columns in a code.

    Examples:
        >>> shift = ac.coders.Coder(
        ...     lambda xp, box, anchor: tuple(b - a for b, a in zip(box, anchor)),
        ...     lambda xp, code, anchor: tuple(c + a for c, a in zip(code, anchor)),
        ... )
        >>> shift.encode([1, 1, 5, 6], anchors=[0, 0, 4, 4])
        array([1., 1., 1., 2.])
    """

    #: The number of columns in a box, and in an anchor.
    box_width: ClassVar[int] = 4
    #: A user's formulas may read state that changes, so they are traced on each call.
    _has_builtin_formulas: ClassVar[bool] = False

    def __init__(
        self, encode: Formula, decode: Formula, params: Sequence[float] = (), *, code_width: int = 4
    ) -> None:
        self._encode, self._decode, self.code_width = encode, decode, code_width
        self._params = tuple(check.validate_number("params", value) for value in params)

    def encode(self, boxes: Array, *, anchors: Anchors | Array) -> Array:
        """Encode ``(..., 4)`` boxes against anchors that broadcast with them."""
        return self._apply_formula(
            self._bind_formula(self._encode, self.box_width),
            "boxes",
            boxes,
            self.box_width,
            anchors,
        )

    def decode(self, deltas: Array, *, anchors: Anchors | Array) -> Array:
        """Decode a network's output to ``(..., 4)`` corners, with gradients."""
        return self._apply_formula(
            self._bind_formula(self._decode, self.code_width),
            "deltas",
            deltas,
            self.code_width,
            anchors,
        )

    def get_formulas(self) -> tuple[Formula, Formula, tuple[float, ...]]:
        """Return `encode`, `decode` and `params`, for a loss to fuse with its own formula."""
        encode = self._bind_formula(self._encode, self.box_width)
        return encode, self._bind_formula(self._decode, self.code_width), self._params

    def promote_with_anchors(self, name: str, x: Array, anchors: Anchors | Array) -> list[Array]:
        """Return `x`, then the rows that describe `anchors` to the formulas, in one float dtype."""
        x, anchors = as_float_operands(**{name: x, "anchors": get_anchor_boxes(anchors)})
        return [x, check.validate_rows("anchors", anchors, self.box_width)]

    def _bind_formula(self, formula: Formula, width: int) -> Formula:
        if self._has_builtin_formulas:
            return formula
        return bind_formula(formula, (width, self.box_width), len(self._params))

    def _apply_formula(
        self, formula: Formula, name: str, x: Array, width: int, anchors: Anchors | Array
    ) -> Array:
        x, *anchor_rows = self.promote_with_anchors(name, x, anchors)
        x = check.validate_rows(name, x, width)
        check.validate_broadcast(1, **{name: x, "anchors": anchor_rows[0]})
        return map_rows(formula, x, *anchor_rows, values=self._params)
