"""One gradient step, as a pure function of tensors, so that it can be traced."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from sitta_sdk.adapters.sizes import resize
from sitta_sdk.engine import guard
from sitta_sdk.engine.method import Method
from sitta_sdk.engine.parameters import ParameterVector, Vector
from sitta_sdk.engine.scene import Scene
from sitta_sdk.engine.step_size import FoundRate, GivenRate, Move, Slope

# A power of two, so it is exact. Without it, per-pixel gradients underflow in fp16.
_LOSS_SCALE = 1024.0
_STRIDE_PER_REACH = 5.0


class State(NamedTuple):
    """All that one step hands to the next.

    Attributes:
        logits: the prediction of the anchor, at the model's own resolution.
        start: a sketch of the prediction before the first step.
        diverged: once true, true for good.
    """

    move: Move
    logits: Tensor
    start: Tensor
    is_first: Tensor
    diverged: Tensor


class Verdict(NamedTuple):
    """What a pass showed of the update that led to it."""

    change: Tensor
    kept_share: Tensor
    start: Tensor
    diverged: Tensor


class Stepper:
    def __init__(
        self, scene: Scene, method: Method, vector: ParameterVector, checkpoints: bool
    ) -> None:
        self._scene, self._method, self._vector = scene, method, vector
        self._checkpoints = checkpoints
        lr = scene.settings.lr
        with torch.no_grad():
            self._reach = method.reach_on(scene) if lr is None else 0.0
        self._rule = FoundRate(self._reach) if lr is None else GivenRate(lr)

    def initial(self, blank_logits: Tensor) -> State:
        anchor = self._vector.initial()
        stride = anchor[0].new_ones(()) * _STRIDE_PER_REACH * self._reach
        true = torch.ones((), dtype=torch.bool, device=stride.device)
        move = Move(anchor, [torch.zeros_like(block) for block in anchor], stride)
        return State(move, blank_logits, guard.sketch(blank_logits), true, ~true)

    def step(self, state: State, image: Tensor) -> tuple[State, Tensor, Tensor]:
        """The next state, the loss before the update, and the logits that it was taken on."""
        scene, method = self._scene, self._method
        parameters = [block.requires_grad_() for block in state.move.parameters()]
        self._vector.load(parameters)
        needs_gradient = method.differentiates == "image" or self._checkpoints
        scene.image = image.detach().requires_grad_(needs_gradient)
        with torch.set_grad_enabled(method.differentiates != "nothing"):
            logits, size = scene.run(scene.image)
        loss = method.loss(scene, resize(logits, size))
        slope = self._differentiate(loss, parameters)
        logits = logits.detach()

        verdict = self._judge(state, logits)
        move = self._rule.advance(state.move, verdict.change, slope)
        anchor_logits = self._rule.kept(state.logits, logits, verdict.kept_share == 1)
        is_first = torch.zeros_like(state.is_first)
        state = State(move, anchor_logits, verdict.start, is_first, verdict.diverged)
        return state, loss.detach(), logits

    def logits_with(self, parameters: Vector, image: Tensor) -> Tensor:
        """A pass without gradients, such as the one after the last update."""
        self._vector.load(parameters)
        with torch.no_grad():
            return self._scene.run(image)[0]

    def settle(self, state: State, logits: Tensor) -> tuple[Tensor, Verdict]:
        """The prediction to hand out for `logits`: an overshoot is taken back in output space."""
        verdict = self._judge(state, logits)
        return self._rule.kept(state.logits, logits, verdict.kept_share), verdict

    def _judge(self, state: State, logits: Tensor) -> Verdict:
        task, now = self._scene.task, guard.sketch(logits)
        before = torch.where(state.is_first, now, guard.sketch(state.logits))
        start = torch.where(state.is_first, now, state.start)
        is_finite = ~guard.is_spoilt(logits)
        change = torch.where(is_finite, guard.change(task, before, now), torch.inf)
        share = self._rule.kept_share(change)
        settled = self._rule.kept(before, now, share)
        diverged = state.diverged | (~is_finite & (state.is_first | (share == 1)))
        if self._scene.settings.guard:
            drifted = guard.change(task, start, settled) > guard.MOST_DRIFT
            diverged = diverged | drifted | guard.has_exploded(start, settled)
        return Verdict(change, share, start, diverged)

    def _differentiate(self, loss: Tensor, parameters: Vector) -> Slope:
        outputs, self._scene.differentiated = self._scene.differentiated, []
        inputs = [*parameters, *outputs]
        gradients: tuple[Tensor | None, ...] = ()
        if loss.requires_grad and self._checkpoints:
            for output in outputs:
                output.retain_grad()
            (loss * _LOSS_SCALE).backward()
            gradients = tuple(each.grad for each in inputs)
        elif loss.requires_grad:
            gradients = torch.autograd.grad(loss * _LOSS_SCALE, inputs, allow_unused=True)
        own, of_outputs = gradients[: len(parameters)], gradients[len(parameters) :]
        if all(gradient is None for gradient in own):
            raise ValueError(
                "No gradient reaches the selected parameters: the model's scores do not depend on "
                "them, or its `forward` runs under `no_grad` or detaches its output. Choose other "
                "`params`, or wrap the module that computes the scores."
            )
        pulls = [gradient.abs().sum() for gradient in of_outputs if gradient is not None]
        pull = sum(pulls, loss.new_zeros(())) / _LOSS_SCALE
        # Zeros made from `pull`, since a recording cannot overwrite what depends on no input.
        unscaled = [
            pull.new_zeros(len(block)).to(block) if gradient is None else gradient.div_(_LOSS_SCALE)
            for block, gradient in zip(parameters, own, strict=True)
        ]
        return Slope([block.detach() for block in parameters], unscaled, pull)
