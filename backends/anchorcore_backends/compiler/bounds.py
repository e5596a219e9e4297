"""How a formula declares the pairs that an engine may skip."""

import math
from collections.abc import Callable
from typing import NamedTuple

from anchorcore_backends.compiler.formula import (
    Formula,
    Namespace,
    Row,
)

type Bounds = Callable[[Namespace, Row], Row]


class Support(NamedTuple):
    """Where a formula of two rows can differ from its `outside` value."""

    bounds: tuple[Bounds, Bounds] | None
    outside: float


_DENSE = Support(None, -math.inf)


def bounded[F: Formula](first: Bounds, second: Bounds, *, outside: float = 0.0) -> Callable[[F], F]:
    """Declare that a formula of two rows equals `outside` wherever their bounds do not meet.

    Engines then skip such pairs. Loops that choose pairs choose only values above `outside`.

    Args:
        first: Gives ``(low x, low y, high x, high y)`` of the first row. Edges count as inside.
        second: The same for the second row.
        outside: The formula's value, for finite rows, where the two do not meet.

    Examples:
        >>> @ac.bounded(ac.formulas.corners, ac.formulas.corners)
        ... def shared_area(xp, a, b):
        ...     return ac.formulas.intersection(xp, a, b)
        >>> ac.iou([[0, 0, 4, 3]], [[1, 0, 5, 3], [7, 7, 9, 9]], kind=shared_area)
        array([[9., 0.]])
    """

    def declare(formula: F) -> F:
        vars(formula)["support"] = Support((first, second), outside)
        return formula

    return declare


def get_support(formula: Formula) -> Support:
    """Return what `bounded` declared. Other formulas run dense, and any value may be chosen."""
    return getattr(formula, "support", _DENSE)
