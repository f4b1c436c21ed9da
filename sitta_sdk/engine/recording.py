"""Tracing a whole adaptation, gradients included, into one graph of tensor operations.

The methods and the loop run as they always do. Only the flow differs: it takes no exit, runs the
step once, and notes where those were.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from sitta_sdk.adapters.containers import leaves, map_tensors, with_tensors
from sitta_sdk.engine.flow import Ended, Ending, Flow
from sitta_sdk.engine.loop import Adaptation, Job
from sitta_sdk.engine.source import Source

_State = TypeVar("_State")


@dataclass(frozen=True)
class RecordedExit:
    condition: Any
    ending: Ending


@dataclass(frozen=True)
class RecordedLoop:
    """Each state is a list of copies, which marks its place in the graph."""

    count: int
    before_step: list[Any]
    after_step: list[Any]
    after_loop: list[Any]


@dataclass(frozen=True)
class Recording:
    """In `events` and `ending`, the nodes of `module` stand in place of tensors."""

    module: fx.GraphModule
    events: list[RecordedExit | RecordedLoop]
    ending: Ending


class _Recorder(Flow):
    records = True

    def __init__(self) -> None:
        self.events: list[RecordedExit | RecordedLoop] = []

    def end_if(self, condition: Tensor | bool, ending: Callable[[], Ending]) -> None:
        if isinstance(condition, Tensor):
            self.events.append(RecordedExit(condition, ending()))
        elif condition:
            raise Ended(ending())

    def may(self, condition: Tensor) -> bool:
        return True

    def repeat(
        self,
        count: int,
        step: Callable[[_State], _State],
        state: _State,
        is_pointless: Callable[[_State], bool],
    ) -> _State:
        before = _copied(state)
        after = _copied(step(before))
        last = _copied(after)
        self.events.append(RecordedLoop(count, *map(leaves, (before, after, last))))
        return last


def _copied(state: _State) -> _State:
    return map_tensors(lambda each: each.clone(memory_format=torch.contiguous_format), state)


def record(job: Job, decompositions: Mapping[Any, Callable[..., Any]] | None = None) -> Recording:
    """The graph takes the tensors of the job's call, and changes none in place."""
    job = replace(job, reading=Source(job.model, job.call, job.settings).reading)
    recorder, recorded = _Recorder(), []

    def adapt(*inputs: Tensor) -> list[Tensor]:
        call = replace(job.call, arguments=with_tensors(job.call.arguments, inputs))
        recorded.extend([recorder.events, Adaptation(replace(job, call=call), recorder).run()])
        return leaves(recorded)

    inputs = leaves(job.call.arguments)
    try:
        module = make_fx(adapt)(*inputs)
    except RuntimeError as error:
        if "Generator" in str(error):
            raise ValueError(
                f'Method "{job.method.name}" draws random numbers, so it cannot be exported, and '
                "compiling it needs torch 2.14 or later. Upgrade, or choose another method."
            ) from error
        if "tracing tensor" not in str(error):
            raise
        raise ValueError(
            "The model or the method reads a tensor's value in Python (aten._local_scalar_dense, "
            "as from `.item()` or `if tensor:`), so it cannot be compiled or exported. Use tensor "
            "operations such as `torch.where` there."
        ) from error
    with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        module = make_fx(torch.func.functionalize(module), decompositions)(*inputs)
    (outputs,) = module.graph.output_node().args
    return Recording(module, *with_tensors(recorded, outputs))  # type: ignore[arg-type]
