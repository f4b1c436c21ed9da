"""How a gradient becomes an update: at a given rate, or by its effect on the prediction."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from sitta_sdk.engine.parameters import Vector

MOMENTUM = 0.9


class Move(NamedTuple):
    """The parameters in use are `anchor + update`.

    Attributes:
        anchor: the last parameters whose prediction was accepted.
        stride: by how much the next update should move the logits that the loss cares about.
    """

    anchor: Vector
    update: Vector
    stride: Tensor

    def parameters(self, share: Tensor | None = None) -> Vector:
        """With the whole update, or that share of it."""
        pairs = zip(self.anchor, self.update, strict=True)
        return [a + u if share is None else torch.addcmul(a, u, share) for a, u in pairs]


class Slope(NamedTuple):
    """The gradient at `parameters`. A rule may overwrite it, since it can be as large as the model.

    Attributes:
        pull: the L1 norm of the gradient with respect to the logits.
    """

    parameters: Vector
    gradient: Vector
    pull: Tensor


@dataclass(frozen=True)
class GivenRate:
    """The paper's SGD with momentum."""

    lr: float

    def kept_share(self, change: Tensor) -> Tensor:
        return torch.ones_like(change)

    def kept(self, before: Tensor, after: Tensor, share: Tensor) -> Tensor:
        """No step is ever taken back."""
        return after

    def advance(self, move: Move, change: Tensor, slope: Slope) -> Move:
        update = [
            gradient.mul_(-self.lr).add_(last, alpha=MOMENTUM)
            for gradient, last in zip(slope.gradient, move.update, strict=True)
        ]
        return Move(slope.parameters, update, move.stride)


@dataclass(frozen=True)
class FoundRate:
    """Steps sized in output space, where all models have the same units.

    To first order, a step of rate r lowers the loss by r·‖gradient‖². Moving every logit by s
    against its own gradient would lower it by s·`pull`. Equating the two gives a rate that
    depends on neither the loss's scale nor the parameters'. The next pass shows what the step
    really did, and s is corrected, or the step is mostly taken back.
    """

    reach: Tensor | float

    def kept_share(self, change: Tensor) -> Tensor:
        """How much of the last update may stand: all of it, unless it overshot."""
        return torch.where(change <= 2.5 * self.reach, 1.0, self.reach / change)

    def kept(self, before: Tensor, after: Tensor, share: Tensor) -> Tensor:
        """The prediction that stands if only that share of the update does."""
        # Exact at both ends, and on CPUs ten times faster than `torch.where` on large tensors.
        return torch.lerp(before, after.nan_to_num(0.0, 0.0, 0.0), share.to(after.dtype))

    def advance(self, move: Move, change: Tensor, slope: Slope) -> Move:
        _, gradient, pull = slope
        share = self.kept_share(change)
        squared_norm = torch.stack([block.dot(block) for block in gradient]).sum()
        accepted = (share == 1) & squared_norm.isfinite()
        correction = (self.reach / change).clamp(0.05, 2)
        stride = move.stride * torch.where(change == 0, 1.0, correction)
        rate = torch.where(accepted & (squared_norm > 0), stride * pull / squared_norm, 0.0)
        retry = torch.where(accepted, 0.0, share.clamp(0.05, 0.5))
        update = [
            block.nan_to_num_(0.0, 0.0, 0.0).mul_(-rate).addcmul_(last, retry)
            for block, last in zip(gradient, move.update, strict=True)
        ]
        return Move(move.parameters(accepted.to(rate.dtype)), update, stride)
