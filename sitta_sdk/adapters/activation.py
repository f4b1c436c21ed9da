"""Telling logits from probabilities."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from enum import Enum
from typing import Any

from torch import Tensor

from sitta_sdk.tasks import log_odds, logarithm

_SQUASHING = re.compile("Sigmoid|Hardsigmoid|Softmax|Tanh|Hardtanh|Clamp|Exp(?!and)")
_LINEAR = re.compile(r"Conv|Addmm|Mm|Bmm|Baddbmm|Linear|\w*Norm")
# A half-precision softmax that the model cast back to fp32 is this far off.
_TOLERANCE = 0.02
# Models that rule a class out with -inf would turn every loss into NaN.
_LOWEST_LOGIT = -1e4


class Activation(Enum):
    """The last thing that a model does to its logits."""

    NONE = "none"
    LOG_SOFTMAX = "log_softmax"
    SOFTMAX = "softmax"
    SIGMOID = "sigmoid"

    @property
    def gives_probabilities(self) -> bool:
        return self in (Activation.SOFTMAX, Activation.SIGMOID)

    def apply(self, logits: Tensor) -> Tensor:
        if self is Activation.NONE:
            return logits
        return logits.sigmoid() if self is Activation.SIGMOID else getattr(logits, self.value)(1)

    def undo(self, scores: Tensor) -> Tensor:
        if not self.gives_probabilities:
            return scores.clamp_min(_LOWEST_LOGIT)
        return log_odds(scores) if self is Activation.SIGMOID else logarithm(scores)


def are_clearly_logits(scores: Tensor) -> bool:
    """Whether even scores of low precision show that no activation made them."""
    low, high = _bounds(scores)
    is_no_logarithm = high > _TOLERANCE or scores.shape[1] == 1
    is_outside = (low < -_TOLERANCE and is_no_logarithm) or high > 1 + 2 * _TOLERANCE
    return is_outside and math.isfinite(high)


def find_activation(
    scores: Tensor, stated: str | None, with_graph: Callable[[], Tensor] | None
) -> Activation:
    """How `scores` were made, given what the user has `stated`.

    Logits can lie between 0 and 1 by chance. Only then is `with_graph` called, for the scores
    again with an autograd graph that shows their last operations.
    """
    low, high = _bounds(scores)
    several = scores.shape[1] > 1
    if stated == "logits" or low < -1e-6 or high > 1 + _TOLERANCE:
        if stated == "probabilities":
            raise ValueError(
                f'output="probabilities", but the scores run from {low:.3g} to {high:.3g}. '
                'Use output="logits", or leave the option out.'
            )
        is_log = several and high <= 0 and scores.logsumexp(1).abs().max() < _TOLERANCE
        return Activation.LOG_SOFTMAX if is_log else Activation.NONE
    excess = float((scores.float().sum(1) - 1).abs().max())
    if several and excess < 1e-5 and high - low > _TOLERANCE:
        return Activation.SOFTMAX
    last = _last_operations(with_graph()) if with_graph and not stated else set()
    if any(_LINEAR.match(name) for name in last):
        return Activation.NONE
    is_sigmoid = any(name.startswith("Sigmoid") for name in last)
    is_softmax = several and excess < _TOLERANCE and not is_sigmoid
    return Activation.SOFTMAX if is_softmax else Activation.SIGMOID


def _bounds(scores: Tensor) -> tuple[float, float]:
    # `aminmax` would first copy channels-last scores.
    scores = scores.detach()
    return float(scores.amin()), float(scores.amax())


def _last_operations(scores: Tensor) -> set[str]:
    """Going back from the scores, the first linear or squashing operation on each path."""
    names: set[str] = set()
    seen: set[Any] = {None}
    nodes: list[Any] = [scores.grad_fn]
    while nodes:
        node = nodes.pop()
        if node in seen:
            continue
        seen.add(node)
        if _SQUASHING.match(node.name()) or _LINEAR.match(node.name()):
            names.add(node.name())
        else:
            nodes.extend(parent for parent, _ in node.next_functions)
    return names
