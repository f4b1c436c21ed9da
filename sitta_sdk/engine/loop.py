"""The one loop: copy the model, prepare, step, judge, and write the output back."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from sitta_sdk.adapters.call import Call
from sitta_sdk.adapters.containers import map_tensors
from sitta_sdk.adapters.families import drop_auxiliary_head
from sitta_sdk.engine.method import Method
from sitta_sdk.engine.parameters import ParameterVector, select_parameters
from sitta_sdk.engine.precision import Precision, caller_precision, is_refusal, precisions_to_try
from sitta_sdk.engine.replica import Replica
from sitta_sdk.engine.scene import Scene, Stop
from sitta_sdk.engine.settings import Report, Settings
from sitta_sdk.engine.source import Source
from sitta_sdk.engine.step import Stepper
from sitta_sdk.tasks import Task

OnStep = Callable[[int, Tensor, Task], None]

_DIVERGED = "the steps diverged: the prediction moved too far, or stopped being finite"


@dataclass(frozen=True)
class Outcome:
    """One image's logits at the model's own resolution, and the model's last output if needed."""

    source: Source
    logits: Tensor
    report: Report
    last_output: Any = None

    def output(self) -> Any:
        """The model's own container, holding the adapted scores."""
        source, adapted = self.source, self.report.status == "adapted"
        if source.reader.route is None:
            last = self.last_output if adapted else source.output
            return map_tensors(lambda new, old: new.to(old.dtype).contiguous(), last, source.output)
        if not adapted and not source.fit.pads:
            return source.output
        return source.reader.write(source.output, self.logits)


def adapt_image(
    model: nn.Module, call: Call, method: Method, settings: Settings, on_step: OnStep | None = None
) -> Outcome:
    """Adapt a private copy of `model` to the one image of `call`."""
    began = time.perf_counter()
    with torch.inference_mode(False), torch.enable_grad():
        call = call.map(lambda tensor: tensor.clone() if tensor.is_inference() else tensor)
        outcome = _Adaptation(model, call, method, settings, on_step).run()
    return replace(outcome, report=replace(outcome.report, seconds=time.perf_counter() - began))


class _Adaptation:
    def __init__(
        self,
        model: nn.Module,
        call: Call,
        method: Method,
        settings: Settings,
        on_step: OnStep | None,
    ) -> None:
        self.model, self.method, self.on_step = model, method, on_step
        self.replica = Replica(model)
        self.kept: dict[str, Any] = {}
        with method.watch(self.replica.module, self.kept):
            self.source = Source(self.replica.module, call, settings)
        self.is_writable = self.source.reader.route is not None
        steps = settings.steps or (0 if self.is_writable else method.steps_if_needed)
        params, self.adapted = select_parameters(model, settings.params) if steps else (None, [])
        self.settings = replace(settings, steps=steps, params=params)
        self.caller = self.precision = caller_precision(call.images.device)
        self.scene: Scene | None = None
        self.losses: list[Tensor] = []

    def run(self) -> Outcome:
        image = self.source.call.images
        if not all(bound.isfinite() for bound in image.aminmax()):
            return self._source("the image has NaN or infinite pixels", fault="input")
        if not self.source.is_finite:
            return self._source("the model's own scores are not finite", fault="source")
        if self.settings.max_passes is not None and self.settings.max_passes <= self.source.passes:
            return self._source(f"max_passes={self.settings.max_passes} allows only the source")
        if not self.settings.steps and type(self.method).prepare is Method.prepare:
            return self._source("no adaptation was asked for")

        fast, plain = precisions_to_try(self.settings.precision, image, self.caller)
        # The losses are summed in full precision, whatever context the caller is in.
        with torch.autocast(image.device.type, enabled=False):
            try:
                return self._adapt(fast)
            except (RuntimeError, TypeError) as error:
                if self.losses or not is_refusal(error):
                    raise
            self.replica = Replica(self.model)
            return self._adapt(plain)

    def _adapt(self, precision: Precision) -> Outcome:
        method, replica, self.precision = self.method, self.replica, precision
        drop_auxiliary_head(replica.module, self.source.reader.route)
        precision.convert(self.model, replica, self.adapted)
        scene = self.scene = Scene(replica.module, self.source, self.settings, precision)
        scene.kept |= self.kept
        try:
            with torch.no_grad():
                logits = method.prepare(scene)
        except Stop as stop:
            return self._source(str(stop))

        affordable = min(self.settings.steps * method.passes_per_step, scene.passes_left - 1)
        steps = int(affordable) // method.passes_per_step
        if steps > 0:
            return self._descend(scene, steps)
        if logits is None:
            if scene.passes_left < 1 or type(method).prepare is Method.prepare:
                return self._source(f"max_passes={self.settings.max_passes} allows no step")
            with torch.no_grad():
                logits, _ = scene.run(scene.image)
        return self._adapted(scene, logits)

    def _descend(self, scene: Scene, steps: int) -> Outcome:
        vector = ParameterVector(self.replica, self.adapted)
        stepper, image = Stepper(scene, self.method, vector), scene.image
        state = stepper.initial(self.source.logits)
        unmoved = state.move.anchor
        for done in range(steps):
            before, (state, loss, logits) = state, stepper.step(state, image)
            self.losses.append(loss)
            # Elsewhere than on a CPU, asking would stall the queue of kernels in every step.
            if (image.is_cpu or self.on_step) and state.diverged:
                return self._source(_DIVERGED, fault="diverged")
            if self.on_step and done:
                self.on_step(done, stepper.settle(before, logits)[0], scene.task)

        logits, verdict = stepper.settle(state, stepper.final_logits(state, image))
        # An output that cannot be written to needs another pass to take an overshoot back.
        needs_a_pass = not self.is_writable and verdict.kept_share < 1
        if verdict.diverged or (needs_a_pass and scene.passes_left < 1):
            return self._source(_DIVERGED, fault="diverged")
        if needs_a_pass:
            move = state.move._replace(update=state.move.update * verdict.kept_share)
            logits = stepper.final_logits(state._replace(move=move), image)
        if self.on_step:
            self.on_step(steps, logits, scene.task)
        if not scene.notes and torch.equal(state.move.anchor + state.move.update, unmoved):
            return self._source("the steps moved no parameter: the gradient or `lr` is zero")
        rate = "a found step size" if self.settings.lr is None else f"lr={self.settings.lr:g}"
        scene.note("took {} of {} steps at {}", steps, self.settings.steps, rate)
        return self._adapted(scene, logits)

    def _adapted(self, scene: Scene, logits: Tensor) -> Outcome:
        if not logits.amax().isfinite():
            return self._source("the adapted scores are not finite", fault="diverged")
        reason = "; ".join(text.format(*values) for text, values in scene.notes) or "prepared"
        report = self._report(Report("adapted", reason))
        return Outcome(self.source, logits, report, scene.last_output)

    def _source(self, reason: str, fault: str | None = None) -> Outcome:
        report = Report("fallback" if fault else "unchanged", reason, fault=fault)
        return Outcome(self.source, self.source.logits, self._report(report))

    def _report(self, report: Report) -> Report:
        source = self.source
        found = {
            "method": self.method.name,
            "task": source.task.name,
            "threshold": getattr(source.task, "threshold", None),
            "output": "probabilities" if source.reader.activation.gives_probabilities else "logits",
            "precision": self.precision.name(source.call.images),
        }
        return replace(
            report,
            settings=vars(self.settings) | found,
            losses=[float(loss) for loss in self.losses],
            passes=self.scene.passes if self.scene else source.passes,
        )
