"""`compile=True`: one recorded and compiled program for each form of call."""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx, nn

from sitta_sdk.adapters.containers import leaves, map_leaves, map_tensors
from sitta_sdk.engine.flow import Ending
from sitta_sdk.engine.guard import is_spoilt
from sitta_sdk.engine.loop import Adaptation, Job
from sitta_sdk.engine.precision import caller_precision, precisions_to_try
from sitta_sdk.engine.program import Exit, Program, Stage
from sitta_sdk.engine.recording import record
from sitta_sdk.engine.replica import snapshot

Values = dict[fx.Node, Tensor]

# Each program holds its own casts of the weights. Further forms of call run uncompiled.
MOST_PROGRAMS = 8
_FEWEST_OPERATIONS = 30
# Trees of CUDA graphs belong to one thread, and a server calls from many.
_COMPILER_OPTIONS = {"freezing": True, "triton.cudagraph_trees": False}


class Compiled:
    def __init__(self) -> None:
        self._model: nn.Module | None = None
        self._runners: dict[str, _Runner] = {}
        # A CUDA graph has one set of buffers, and tracing is not thread-safe.
        self._lock = threading.Lock()

    def run(self, job: Job) -> Ending:
        image = job.call.images
        precisions = precisions_to_try(
            job.settings.precision, image, caller_precision(image.device)
        )
        call = job.call.map(lambda tensor: tensor.contiguous())
        shapes = map_tensors(lambda each: (each.shape, each.dtype, each.device), call.arguments)
        form = repr((shapes, job.wants, precisions))
        with self._lock:
            self._model = snapshot(job.model) if self._model is None else self._model
            job = replace(job, model=self._model, call=call, precisions=precisions)
            # A spoilt image cannot show how the model's scores are to be read.
            is_wanted = form not in self._runners and len(self._runners) < MOST_PROGRAMS
            if is_wanted and not job.on_step and not is_spoilt(image):
                self._runners[form] = _Runner(Program(record(job)), image.device, job.settings.seed)
            if form in self._runners and not job.on_step:
                with torch.no_grad(), torch.autocast(image.device.type, enabled=False):
                    return self._runners[form](leaves(call.arguments))
        return Adaptation(job).run()


class _Runner:
    def __init__(self, program: Program, device: torch.device, seed: int) -> None:
        self._program, self._device, self._seed = program, device, seed
        self._functions: dict[Stage, Callable[..., Any]] = {}

    def __call__(self, inputs: list[Tensor]) -> Ending:
        program = self._program
        values = dict(zip(program.inputs, inputs, strict=True))
        for generator in program.generators:
            generator.manual_seed(self._seed)
        for part in program.parts:
            if isinstance(part, Exit):
                self._run(part.test, values)
                if values[part.condition]:
                    # Rare or trivial, so not worth the wait for a compiler.
                    self._run(part.answer, values, compiled=False)
                    return map_leaves(values.__getitem__, fx.Node, part.ending)
                continue
            self._run(part.entry, values)
            for _ in range(part.states.count):
                self._run(part.body, values)
                state = [values[node] for node in part.states.after_step]
                values |= zip(part.states.before_step, state, strict=True)
            values |= zip(part.states.after_loop, state, strict=True)
        self._run(program.answer, values)
        return map_leaves(values.__getitem__, fx.Node, program.ending)

    def _run(self, stage: Stage, values: Values, compiled: bool = True) -> None:
        uses_graphs = self._device.type == "cuda"
        if stage not in self._functions:
            module = self._program.module(stage)
            options: Any = _COMPILER_OPTIONS | {"triton.cudagraphs": uses_graphs}
            is_worth_it = compiled and len(stage.nodes) > _FEWEST_OPERATIONS
            self._functions[stage] = (
                torch.compile(module, dynamic=False, options=options) if is_worth_it else module
            )
        outputs = self._functions[stage](*(values[node] for node in stage.inputs))
        # The next replay of a CUDA graph overwrites its outputs.
        values |= zip(
            stage.outputs, map(Tensor.clone, outputs) if uses_graphs else outputs, strict=True
        )
