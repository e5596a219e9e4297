"""Classification losses: one function of each logit and of its anchor's label and target."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, cast

from anchorcore import _checks as check
from anchorcore.assign.inputs import pad_image_list
from anchorcore.assign.match import Match
from anchorcore.losses.inputs import (
    Reduction,
    compute_scale,
    prepare_constant,
    prepare_normalizer,
    prepare_predictions,
    validate_object_shape,
)
from anchorcore_backends import primitives
from anchorcore_backends.arrays import (
    Array,
    as_integers,
    stop_gradient,
    to_numpy,
)
from anchorcore_backends.compiler.formula import Column, Formula, Namespace, Range, Table
from anchorcore_backends.dispatch import can_read_values

type ClassLossKind = Literal["bce", "focal", "quality_focal", "varifocal", "softmax"]

#: The labels of anchors without an object: negatives of a sigmoid loss, and ignored anchors.
_NEGATIVE, _IGNORED = -1, -2
#: The base of a power is at least this, so that the derivative does not overflow float32.
_MIN_BASE = 1e-30
#: A soft target may exceed 1 by this much, through rounding.
_QUALITY_TOLERANCE = 1e-3

_AXIS_COUNTS = {"sum": None, "image": 2, "anchor": 1}
#: The optional parameters that each kind takes, with their defaults.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "bce": {"quality": None},
    "focal": {"quality": None, "alpha": 0.25, "gamma": 2.0},
    "quality_focal": {"quality": None, "gamma": 2.0},
    "varifocal": {"quality": None, "alpha": 0.75, "gamma": 2.0, "detach_modulation": False},
    "softmax": {"background": None},
}


def compute_class_loss(
    logits: Array,
    match: Match,
    labels: Array | Sequence[Array],
    *,
    kind: ClassLossKind,
    quality: Array | None = None,
    alpha: float | None = None,
    gamma: float | None = None,
    detach_modulation: bool | None = None,
    background: int | None = None,
    class_weights: Array | None = None,
    normalizer: Array | float | None = None,
    reduction: Reduction = "sum",
) -> Array:
    """Return the classification loss of all anchors that are not ignored, with gradients.

    With the sigmoid kinds, the target ``t`` is `quality`, or 1, at the class of a positive anchor's
    object, and 0 elsewhere. Each logit, of probability ``p``, adds its binary cross-entropy times

    - ``"bce"``: 1.
    - ``"focal"``: ``t * (1 - p) + (1 - t) * p`` to the power `gamma`, times
      ``t * alpha + (1 - t) * (1 - alpha)``.
    - ``"quality_focal"``: ``abs(t - p) ** gamma``.
    - ``"varifocal"``: ``t`` at the object's class, and ``alpha * p ** gamma`` elsewhere.

    ``"softmax"`` is the cross-entropy over the classes, and has first derivatives only.

    An object with a negative label is padding, so its anchors are negative. A logit that is not
    finite, or a NaN in ``match.quality``, gives a NaN loss and gradient unless it is ignored.

    Args:
        logits: ``(..., N, C)``, in any memory layout.
        match: Any assigner's result.
        labels: ``(..., G)`` integers below C, or a list with those of each image.
        kind: One of the five above.
        quality: ``(..., N)`` soft targets from 0 to 1, such as ``match.quality``. No gradient.
        alpha: By default 0.25 for ``"focal"`` and 0.75 for ``"varifocal"``.
        gamma: By default 2.
        detach_modulation: For ``"varifocal"``: ``p ** gamma`` has no gradient, as in RT-DETR.
        background: Required by ``"softmax"``: the class of negative anchors.
        class_weights: ``(C,)``. With the sigmoid kinds they multiply each class's logits' loss,
            negatives included; with ``"softmax"``, the loss of the anchors of each target class.
        normalizer: One number, or ``(...)`` with one per image. Divides the loss, where above 1.
        reduction: ``"sum"`` gives ``()``, ``"image"`` ``(...)`` and ``"anchor"`` ``(..., N)``.

    Examples:
        >>> match = ac.assign.max_iou([[0, 0, 10, 10], [20, 0, 30, 10]], [[0, 0, 10, 8]])
        >>> logits = np.array([[-99.0, 0], [0, 0]])
        >>> ac.losses.compute_class_loss(logits, match, [1], kind="bce", reduction="anchor")
        array([0.69314718, 1.38629436])
    """
    options = _resolve_options(
        kind,
        quality=quality,
        alpha=alpha,
        gamma=gamma,
        detach_modulation=detach_modulation,
        background=background,
    )
    axis_count = check.get_option("reduction", reduction, _AXIS_COUNTS)
    logits, match_quality = prepare_predictions("logits", logits, match)
    class_count = logits.shape[-1]
    labels = as_integers("labels", pad_image_list("labels", labels, -1), logits)
    validate_object_shape("labels", labels, match)
    if quality is not None:
        shape = match.index.shape
        quality = prepare_constant("quality", quality, match_quality, shape, "one per anchor")
    if class_weights is not None:
        class_weights = prepare_constant(
            "class_weights", class_weights, match_quality, [class_count], "one per class"
        )
    negative_label = _validate_background(background, class_count) if kind == "softmax" else -1
    if all(map(can_read_values, (labels, match.index))):
        _validate_labels(labels, match.index, class_count, negative_label)
        _validate_quality(quality, match.index)

    # A softmax weighs whole anchors, so its class weights are passed in place of soft targets.
    formula, parameters = _select_formula(kind, options)
    target = 1.0 if quality is None else quality
    if kind == "softmax":
        parameters = [primitives.log_sum_exp(stop_gradient(logits))[..., None]]
        if class_weights is not None:
            target, class_weights = Table(class_weights, 1), None
    targets = compute_anchor_targets(
        match, match_quality, labels, target, class_count, negative_label
    )
    normalizer = prepare_normalizer(normalizer, match_quality, 2)
    return sum_class_loss(
        formula, logits, targets, class_weights, normalizer, parameters, axis_count
    )


def compute_anchor_targets(
    match: Match,
    match_quality: Array,
    labels: Array,
    target: Any,
    class_count: int,
    negative_label: int = _NEGATIVE,
) -> Any:
    """Return each anchor's ``"label"``, and its ``"target"``: given, or read from a `Table`."""
    formula: Formula = _compute_targets
    if isinstance(target, Table):
        formula = _compute_weighted_targets
    values = [match.index, match.ignored, match_quality, Table(labels, 1, _NEGATIVE), target]
    return primitives.map_rows(formula, values=[*values, class_count, negative_label])


def sum_class_loss(
    formula: Formula,
    logits: Array,
    targets: dict[str, Array],
    class_weights: Array | None,
    normalizer: Array,
    parameters: Sequence[Any] = (),
    axis_count: int | None = None,
) -> Array:
    """Reduce the loss of validated arguments, given the result of `compute_anchor_targets`."""
    operands = [
        logits,
        Range(logits.shape[-1]),
        targets["label"][..., None],
        targets["target"][..., None],
        1.0 if class_weights is None else class_weights,
        normalizer,
    ]
    return primitives.map_reduce(formula, values=[*operands, *parameters], axis_count=axis_count)


def _resolve_options(kind: str, **arguments: Any) -> dict[str, Any]:
    """Fill in the defaults of `kind`, and reject the arguments that it does not take."""
    options = dict(check.get_option("kind", kind, _DEFAULTS))
    for name, value in arguments.items():
        if value is not None:
            if name not in options:
                kinds = " or ".join(repr(key) for key, names in _DEFAULTS.items() if name in names)
                raise ValueError(f"{name} requires kind {kinds}, got kind={kind!r}")
            options[name] = value
    return options


def _select_formula(kind: str, options: dict[str, Any]) -> tuple[Formula, list[Any]]:
    """Return the formula of `kind`, and the parameters that follow its other operands."""
    if kind in ("bce", "softmax"):
        return BCE_LOSS if kind == "bce" else _SOFTMAX_LOSS, []
    alpha = check.validate_number("alpha", options.get("alpha", 0.5), 0, 1)
    gamma = check.validate_non_negative("gamma", options["gamma"])
    power = _compute_square if gamma == 2 else _compute_power
    if options.get("detach_modulation"):
        power = _compute_detached_square if gamma == 2 else _compute_detached_power
    return cast(Formula, _MaskedLoss(_MODULATED_LOSSES[kind], power)), [alpha, gamma]


def _validate_background(background: int | None, class_count: int) -> int:
    if background is None:
        raise TypeError(
            'kind="softmax" requires background, the class of negative anchors, '
            f"such as 0 or {class_count - 1}"
        )
    if (index := check.validate_count("background", background)) >= class_count:
        raise ValueError(f"background must be below the class count, {class_count}, got {index}")
    return index


def _validate_labels(labels: Array, index: Array, class_count: int, background: int) -> None:
    """Reject bad labels of matched objects. Padding that `valid` marked may hold any label."""
    values = to_numpy(labels)
    if not ((values >= class_count) | ((values == background) & (values >= 0))).any():
        return
    values = to_numpy(primitives.gather_values(labels, index, _NEGATIVE))
    if (values >= class_count).any():
        raise ValueError(
            f"labels must be below {class_count}, the number of logits per anchor, "
            f"got {values.max()}"
        )
    if background >= 0 and (values == background).any():
        raise ValueError(f"labels must differ from background, got {background} in both")


def _validate_quality(quality: Array | None, index: Array) -> None:
    if quality is None or not can_read_values(quality):
        return
    values = to_numpy(quality)[to_numpy(index) >= 0]
    if (invalid := values[(values < 0) | (values > 1 + _QUALITY_TOLERANCE)]).size:
        raise ValueError(f"quality must be from 0 to 1 at positive anchors, got {invalid[0]:g}")


def _compute_targets(
    xp: Namespace,
    index: Column,
    ignored: Column,
    match_quality: Column,
    labels: Any,
    quality: Column,
    class_count: Column,
    background: Column,
) -> dict[str, Column]:
    """Return each anchor's label and its target there. Invalid input gives NaN at class 0."""
    label = labels[index]
    is_positive = label >= 0
    is_out_of_range = (quality < 0) | (quality > 1 + _QUALITY_TOLERANCE)
    is_invalid = (label >= class_count) | (label == background) | is_out_of_range
    is_invalid = (is_positive & is_invalid) | (match_quality != match_quality)
    label = xp.where(is_invalid, 0, xp.where(is_positive, label, background))
    target = xp.where(is_invalid, math.nan, xp.where(is_positive, quality, 1.0))
    return {"label": xp.where(ignored, _IGNORED, label), "target": target}


def _compute_weighted_targets(
    xp: Namespace,
    index: Column,
    ignored: Column,
    match_quality: Column,
    labels: Any,
    class_weights: Any,
    *limits: Column,
) -> dict[str, Column]:
    """Do `_compute_targets` with the weight of each anchor's label as its target."""
    one = xp.astype(index == index, match_quality.dtype)
    result = _compute_targets(xp, index, ignored, match_quality, labels, one, *limits)
    return result | {"target": result["target"] * class_weights[result["label"]]}


class _MaskedLoss(NamedTuple):
    """Weighs the loss of one logit, and keeps ignored anchors out of values and gradients."""

    compute_term: Formula
    power: Formula | None = None

    def __call__(self, xp: Namespace, *columns: Column) -> Column:
        logit, class_index, label, target, class_weight, normalizer, *parameters = columns
        is_ignored = label == _IGNORED
        logit = xp.where(is_ignored, 0.0, logit)
        if self.power is not None:
            parameters.append(self.power)
        term = self.compute_term(xp, logit, label == class_index, target, *parameters)
        # A NaN factor reaches the gradient too, which is what a gradient scaler tests.
        scale = xp.where(xp.isfinite(logit), compute_scale(xp, class_weight, normalizer), math.nan)
        return xp.where(is_ignored, 0.0, term * scale)


def _compute_bce(xp: Namespace, logit: Column, is_label: Column, target: Column) -> Column:
    return xp.softplus(logit) - xp.where(is_label, target, 0.0) * logit


def _compute_softmax_loss(
    xp: Namespace, logit: Column, is_label: Column, weight: Column, log_total: Column
) -> Column:
    """`log_total` is a constant, so a term of value 0 supplies its gradient, the probability."""
    probability = xp.exp(logit - log_total)
    zero = probability - xp.stop_gradient(probability)
    return weight * (xp.where(is_label, log_total - logit, 0.0) + zero)


def _reflect_logit(
    xp: Namespace, logit: Column, is_label: Column, target: Column
) -> tuple[Column, Column, Column]:
    """Return the target, probability and cross-entropy, with ``1 - t`` and ``1 - p`` at the label.

    The losses are symmetric under that exchange, and after it nothing cancels at large logits.
    """
    logit, target = xp.where(is_label, -logit, logit), xp.where(is_label, 1 - target, 0.0)
    return target, xp.sigmoid(logit), xp.softplus(logit) - target * logit


def _compute_focal(
    xp: Namespace, logit: Column, is_label: Column, target: Column, *rest: Any
) -> Column:
    alpha, gamma, power = rest
    balance = xp.where(is_label, target * alpha + (1 - target) * (1 - alpha), 1 - alpha)
    target, probability, entropy = _reflect_logit(xp, logit, is_label, target)
    return balance * power(xp, target + (1 - 2 * target) * probability, gamma) * entropy


def _compute_quality_focal(
    xp: Namespace, logit: Column, is_label: Column, target: Column, *rest: Any
) -> Column:
    _, gamma, power = rest
    target, probability, entropy = _reflect_logit(xp, logit, is_label, target)
    return power(xp, xp.abs(target - probability), gamma) * entropy


def _compute_varifocal(
    xp: Namespace, logit: Column, is_label: Column, target: Column, *rest: Any
) -> Column:
    alpha, gamma, power = rest
    _, probability, entropy = _reflect_logit(xp, logit, is_label, target)
    return xp.where(is_label, target, alpha * power(xp, probability, gamma)) * entropy


def _compute_square(_: Namespace, base: Column, _exponent: Column) -> Column:
    return base * base


def _compute_power(xp: Namespace, base: Column, exponent: Column) -> Column:
    return xp.exp(exponent * xp.log(xp.where(base < _MIN_BASE, _MIN_BASE, base)))


def _compute_detached_square(xp: Namespace, base: Column, exponent: Column) -> Column:
    return xp.stop_gradient(_compute_square(xp, base, exponent))


def _compute_detached_power(xp: Namespace, base: Column, exponent: Column) -> Column:
    return xp.stop_gradient(_compute_power(xp, base, exponent))


BCE_LOSS = cast(Formula, _MaskedLoss(_compute_bce))
_SOFTMAX_LOSS = cast(Formula, _MaskedLoss(_compute_softmax_loss))
_MODULATED_LOSSES: dict[str, Formula] = {
    "focal": _compute_focal,
    "quality_focal": _compute_quality_focal,
    "varifocal": _compute_varifocal,
}
