"""How a gradient becomes an update: at a given rate, or by its effect on the prediction."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

MOMENTUM = 0.9


class Move(NamedTuple):
    """The parameters in use are `anchor + update`.

    Attributes:
        anchor: the last parameters whose prediction was accepted.
        stride: by how much the next update should move the logits that the loss cares about.
    """

    anchor: Tensor
    update: Tensor
    stride: Tensor


@dataclass(frozen=True)
class GivenRate:
    """The paper's SGD with momentum."""

    lr: float

    def kept_share(self, change: Tensor) -> Tensor:
        return torch.ones_like(change)

    def advance(self, move: Move, change: Tensor, gradient: Tensor, pull: Tensor) -> Move:
        update = torch.add(MOMENTUM * move.update, gradient, alpha=-self.lr)
        return Move(move.anchor + move.update, update, move.stride)


@dataclass(frozen=True)
class FoundRate:
    """Steps sized in output space, where all models have the same units.

    To first order, a step of rate r lowers the loss by r·‖gradient‖². Moving every logit by s
    against its own gradient would lower it by s·`pull`, the L1 norm of those gradients. Equating
    the two gives a rate that depends on neither the loss's scale nor the parameters'. The next
    pass shows what the step really did, and s is corrected, or the step is mostly taken back.
    """

    reach: Tensor | float

    def kept_share(self, change: Tensor) -> Tensor:
        """How much of the last update may stand: all of it, unless it overshot."""
        return torch.where(change <= 2.5 * self.reach, 1.0, self.reach / change)

    def advance(self, move: Move, change: Tensor, gradient: Tensor, pull: Tensor) -> Move:
        share, squared_norm = self.kept_share(change), gradient.square().sum()
        accepted = (share == 1) & squared_norm.isfinite()
        correction = (self.reach / change).clamp(0.05, 2)
        stride = move.stride * torch.where(change == 0, 1.0, correction)
        rate = torch.where(accepted & (squared_norm > 0), stride * pull / squared_norm, 0.0)
        retry = torch.where(accepted, 0.0, share.clamp(0.05, 0.5))
        anchor = torch.addcmul(move.anchor, move.update, accepted.to(rate.dtype))
        update = torch.addcmul(retry * move.update, gradient.nan_to_num(0.0, 0.0, 0.0), -rate)
        return Move(anchor, update, stride)
