"""Running a job whole, in tiles or compiled, and reporting on it."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from sitta_sdk.adapters.fitting import is_out_of_memory
from sitta_sdk.adapters.tiles import Tiles
from sitta_sdk.engine.compiled import Compiled
from sitta_sdk.engine.flow import Ending
from sitta_sdk.engine.loop import Adaptation, Job
from sitta_sdk.engine.settings import Report
from sitta_sdk.engine.tiling import adapt_in_tiles


@contextlib.contextmanager
def differentiable(job: Job) -> Iterator[Job]:
    """Leave the caller's `no_grad` and `inference_mode`, and the tensors made in the latter."""
    with torch.inference_mode(False), torch.enable_grad():
        call = job.call.map(lambda tensor: tensor.clone() if tensor.is_inference() else tensor)
        yield replace(job, call=call)


class Driver:
    """Keeps nothing between images, unless it compiles."""

    def __init__(self, compiles: bool) -> None:
        self._compiled = Compiled() if compiles else None

    def forget(self) -> None:
        """Drop any snapshot of the weights."""
        self._compiled = self._compiled and Compiled()

    def run(self, job: Job) -> tuple[Ending, Report]:
        began, size = time.perf_counter(), tuple(job.call.images.shape[2:])
        try:
            with differentiable(job) as job:
                if self._compiled:
                    ending = self._compiled.run(job)
                elif job.settings.tile and len(tiles := Tiles(size, job.settings.tile)) > 1:
                    ending = adapt_in_tiles(job, tiles)
                else:
                    ending = Adaptation(job).run()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            remedy = "Use a smaller `tile`" if job.settings.tile else "Pass tile=512 or the like"
            raise torch.OutOfMemoryError(
                f"Out of memory while adapting to an image of size {size}. {remedy}, or shrink "
                "the image."
            ) from error
        return ending, _report(ending, began)

    def __reduce__(self) -> tuple[Any, ...]:
        # Compiled code can be neither pickled nor copied.
        return Driver, (self._compiled is not None,)


def _report(ending: Ending, began: float) -> Report:
    reason = "; ".join(note.text.format(*note.values) for note in ending.notes if note.applies)
    losses = [] if ending.losses is None else ending.losses.tolist()
    while losses and math.isnan(losses[0]):
        del losses[0]
    seconds = time.perf_counter() - began
    return Report(
        ending.status, reason, ending.settings, losses, ending.passes, seconds, ending.fault
    )
