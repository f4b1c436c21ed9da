"""The one loop: copy the model, prepare, step, judge, and write the output back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor, nn

from sitta_sdk.adapters.call import Call
from sitta_sdk.adapters.containers import map_tensors
from sitta_sdk.adapters.families import may_checkpoint
from sitta_sdk.engine.flow import Ended, Ending, Flow, Note
from sitta_sdk.engine.guard import is_spoilt
from sitta_sdk.engine.layers import speed_up_gradients
from sitta_sdk.engine.method import Method
from sitta_sdk.engine.parameters import ParameterVector, select_parameters
from sitta_sdk.engine.precision import Precision, is_refusal, precisions_to_try
from sitta_sdk.engine.replica import Replica
from sitta_sdk.engine.scene import Scene
from sitta_sdk.engine.settings import Settings
from sitta_sdk.engine.source import Reading, Source
from sitta_sdk.engine.step import State, Stepper
from sitta_sdk.tasks import Task

OnStep = Callable[[int, Tensor, Task], None]
Wanted = Literal["logits", "output", "source", "model"]

BAD_PIXELS = "the image has NaN or infinite pixels"
BAD_SCORES = "the adapted scores are not finite"
DIVERGED = "the steps diverged: the prediction moved too far, or stopped being finite"


@dataclass(frozen=True)
class Job:
    """One image to adapt a model to.

    Attributes:
        wants: just the "logits", or beside them the model's "output", the "source" logits, or
            the adapted "model" to predict other pixels with.
        reading, precisions: what is known already. Otherwise they are found from the image.
    """

    model: nn.Module
    call: Call
    method: Method
    settings: Settings
    wants: Wanted
    on_step: OnStep | None = None
    reading: Reading | None = None
    precisions: list[Precision] | None = None


class Adaptation:
    """The work on one image. Nothing of it outlives `run`, unless the object is kept."""

    def __init__(self, job: Job, flow: Flow | None = None) -> None:
        self.job, self.flow = job, flow or Flow()
        self.source = self._fallback = Source(job.model, job.call, job.settings, job.reading)
        self.settings, self.precision = job.settings, self.source.caller
        self.scene: Scene | None = None
        self.losses: Tensor | None = None
        self.steps_begun = 0

    def run(self) -> Ending:
        try:
            # The losses are summed in full precision, whatever context the caller is in.
            with torch.autocast(self.job.call.images.device.type, enabled=False):
                return self._run()
        except Ended as ended:
            return ended.ending

    def _run(self) -> Ending:
        job, method, source, settings = self.job, self.job.method, self.source, self.settings
        image, replica, kept = job.call.images, Replica(job.model), dict[str, Any]()
        # Otherwise the method's own first pass stands in, and an exact one follows only a fault.
        source_first = (
            method.needs_source
            or (settings.lr is None and type(method).reach_on is not Method.reach_on)
            or job.wants == "source"
            # A recorded loop hands on nothing but its state, so it cannot supply the container.
            or (job.wants == "output" and self.flow.records and settings.steps > 0)
            or settings.max_passes is not None
            or image.dtype != torch.float32
            or source.caller.autocast is not None
        )
        if source_first:
            with method.watch(replica.module, kept):
                source.run(replica.module)
        else:
            self._fallback = Source(job.model, job.call, settings, job.reading)
        steps = settings.steps
        if not steps and method.steps_if_needed and not self._is_writable:
            steps = method.steps_if_needed
        params, adapted = select_parameters(job.model, settings.params) if steps else (None, [])
        self.settings = replace(settings, steps=steps, params=params)

        self._keep_source_if(is_spoilt(image), BAD_PIXELS, fault="input")
        if source_first:
            reason = "the model's own scores are not finite"
            self._keep_source_if(is_spoilt(source.logits), reason, fault="source")
        has_no_room = settings.max_passes is not None and settings.max_passes <= source.passes
        self._keep_source_if(
            has_no_room, "max_passes={} allows only the source", settings.max_passes
        )
        self._keep_source_if(not steps and not self._prepares, "no adaptation was asked for")

        fast, plain = job.precisions or precisions_to_try(settings.precision, image, source.caller)
        try:
            return self._adapt(replica, fast.suited_to(replica), adapted, kept)
        except (RuntimeError, TypeError) as error:
            if self.steps_begun > 1 or not is_refusal(error):
                raise
        self.steps_begun = 0
        return self._adapt(Replica(job.model), plain, adapted, kept)

    @property
    def _is_writable(self) -> bool:
        return self.source.reading.reader.route is not None

    @property
    def _prepares(self) -> bool:
        return type(self.job.method).prepare is not Method.prepare

    def _adapt(
        self, replica: Replica, precision: Precision, adapted: list[Tensor], kept: dict[str, Any]
    ) -> Ending:
        method, self.precision = self.job.method, precision
        precision.convert(replica, adapted)
        # A compiler or another runtime chooses its own kernels.
        if adapted and precision.channels_last and not self.flow.records:
            speed_up_gradients(replica)
        scene = self.scene = Scene(replica.module, self.source, self.settings, precision, self.flow)
        scene.kept |= kept
        scene.end_if = self._answer_if
        try:
            with torch.no_grad():
                logits = method.prepare(scene)
            affordable = min(self.settings.steps * method.passes_per_step, scene.passes_left - 1)
            steps = int(affordable) // method.passes_per_step
            if steps > 0:
                vector = ParameterVector(replica, adapted, precision)
                logits = self._descend(scene, vector, steps)
            elif logits is None:
                is_stuck = scene.passes_left < 1 or not self._prepares
                self._keep_source_if(
                    is_stuck, "max_passes={} allows no step", self.settings.max_passes
                )
                with torch.no_grad():
                    logits, _ = scene.run(scene.image)
            self._keep_source_if(is_spoilt(logits), BAD_SCORES, fault="diverged")
            return self._adapted(scene, logits, scene.notes or [Note("prepared")])
        finally:
            # The two hold each other, which would keep the image's tensors until a collection.
            del scene.end_if

    def _descend(self, scene: Scene, vector: ParameterVector, steps: int) -> Tensor:
        job, image = self.job, scene.image
        stepper = Stepper(scene, job.method, vector, may_checkpoint(job.model))
        first, passes = stepper.initial(self._blank_logits()), scene.own_passes

        def step(carried: tuple[State, Tensor]) -> tuple[State, Tensor]:
            self.steps_begun += 1
            state, loss, logits = stepper.step(carried[0], image)
            if job.on_step and self.steps_begun > 1 and not state.diverged:
                job.on_step(self.steps_begun - 1, stepper.settle(carried[0], logits)[0], scene.task)
            return state, torch.cat([carried[1][1:], loss[None].to(carried[1])])

        def has_diverged(carried: tuple[State, Tensor]) -> bool:
            # Elsewhere than on a CPU, asking would stall the queue of kernels in every step.
            return image.is_cpu and bool(carried[0].diverged)

        losses = image.new_full((steps,), torch.nan)
        state, self.losses = self.flow.repeat(steps, step, (first, losses), has_diverged)
        if self.flow.records:
            scene.own_passes += (steps - 1) * (scene.own_passes - passes)

        settled = state.move.parameters()
        logits, verdict = stepper.settle(state, stepper.logits_with(settled, image))
        self._keep_source_if(verdict.diverged, DIVERGED, fault="diverged")
        # An overshoot is taken back in the logits. What is not made of them needs the weights.
        if has_overshot := self.flow.may(verdict.kept_share < 1):
            settled = state.move.parameters(verdict.kept_share)
        if job.wants == "model":
            vector.load(settled)
        elif not self._is_writable and scene.passes_left < 1:
            self._keep_source_if(verdict.kept_share < 1, DIVERGED, fault="diverged")
        elif not self._is_writable and has_overshot:
            logits = stepper.logits_with(settled, image)
        if job.on_step:
            job.on_step(steps, logits, scene.task)
        if not scene.notes:
            pairs = zip(settled, first.move.anchor, strict=True)
            unmoved = torch.stack([(now == before).all() for now, before in pairs]).all()
            self._keep_source_if(
                unmoved, "the steps moved no parameter: the gradient or `lr` is zero"
            )
        rate = "a found step size" if self.settings.lr is None else f"lr={self.settings.lr:g}"
        scene.note("took {} of {} steps at {}", steps, self.settings.steps, rate)
        return logits

    def _blank_logits(self) -> Tensor:
        """The first step reads no earlier prediction, but a recorded loop needs its shape."""
        image = self.job.call.images
        if self.flow.records:
            return image.new_zeros(self._fallback.logits.shape, dtype=self._fallback.logits.dtype)
        return image.new_zeros(
            (1,) * image.ndim, dtype=torch.promote_types(image.dtype, torch.float32)
        )

    def _keep_source_if(
        self, condition: Tensor | bool, text: str, *values: Any, fault: str | None = None
    ) -> None:
        def ending() -> Ending:
            source = self._fallback
            logits, output = source.logits, source.output() if self.job.wants == "output" else None
            status: Any = "fallback" if fault else "unchanged"
            return self._ending(source, status, [Note(text, values)], logits, output, fault)

        self.flow.end_if(condition, ending)

    def _answer_if(self, condition: Tensor | bool, logits: Tensor | None, note: Note) -> None:
        scene = self.scene
        if scene is None or logits is None or self.settings.steps or self.job.wants == "model":
            self._keep_source_if(condition, note.text, *note.values)
        else:
            self.flow.end_if(condition, lambda: self._adapted(scene, logits, [note]))

    def _adapted(self, scene: Scene, logits: Tensor, notes: list[Note]) -> Ending:
        source, output = self.source, None
        if self.job.wants == "output" and self._is_writable:
            written = source.reading.reader.write(source.container, logits)
            output = map_tensors(Tensor.contiguous, written)
        elif self.job.wants == "output":
            output = map_tensors(
                lambda new, old: new.to(old.dtype).contiguous(), scene.last_output, source.container
            )
        return self._ending(source, "adapted", notes, logits, output)

    def _ending(
        self,
        source: Source,
        status: Any,
        notes: list[Note],
        logits: Tensor,
        output: Any,
        fault: str | None = None,
    ) -> Ending:
        reading, own_passes = source.reading, self.scene.own_passes if self.scene else 0
        found = {
            "method": self.job.method.name,
            "task": reading.task.name,
            "threshold": getattr(reading.task, "threshold", None),
            "output": "probabilities"
            if reading.reader.activation.gives_probabilities
            else "logits",
            "precision": self.precision.name(self.job.call.images),
        }
        return Ending(
            status,
            tuple(notes),
            fault,
            own_passes + sum(each.passes for each in {source, self.source}),
            vars(self.settings) | found,
            reading.task,
            logits,
            self.losses,
            self.source.logits if self.job.wants == "source" else None,
            output,
        )
