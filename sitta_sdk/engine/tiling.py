"""A large image: adapt once, to a mosaic of it, and then predict tile by tile."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sitta_sdk.adapters.containers import Route, tensors_in, with_item
from sitta_sdk.adapters.tiles import Canvas, Place, Tiles
from sitta_sdk.engine import guard
from sitta_sdk.engine.flow import Ending, Note
from sitta_sdk.engine.loop import BAD_PIXELS, BAD_SCORES, DIVERGED, Adaptation, Job
from sitta_sdk.engine.replica import Replica
from sitta_sdk.engine.source import Source

# Beyond so many values, the source's logits are kept in half precision beside the adapted ones.
_MOST_EXACT_VALUES = 2**28


def adapt_in_tiles(job: Job, tiles: Tiles) -> Ending:
    if job.on_step:
        raise ValueError("`on_step` cannot be used on an image that is tiled. Leave `tile` out.")
    adaptation = Adaptation(replace(job, call=job.call.warped(tiles.mosaic), wants="model"))
    ending = adaptation.run()
    if job.wants == "output" and adaptation.source.reading.reader.route is None:
        raise ValueError(
            "The scores are computed from the model's output, as from a query model's, so its "
            "tiles cannot be joined into one output. With `tile`, call `adapt` or `predict`."
        )
    if guard.is_spoilt(job.call.images):
        ending = replace(ending, status="fallback", notes=(Note(BAD_PIXELS),), fault="input")
    ending = _predict(job, tiles, adaptation, ending)
    if ending.status == "adapted" and (reason := _fault(ending, _is_guarded(adaptation))):
        # Without the first canvas, whose memory the second needs.
        blank: dict[str, Any] = {
            "logits": ending.logits.new_empty(0),
            "source_logits": None,
            "output": None,
        }
        ending = replace(
            ending, status="fallback", notes=(Note(reason),), fault="diverged", **blank
        )
        ending = _predict(job, tiles, adaptation, ending)
    return replace(ending, notes=(*ending.notes, Note("blended {} tiles", (len(tiles),))))


def _is_guarded(adaptation: Adaptation) -> bool:
    return adaptation.settings.guard and adaptation.losses is not None


def _fault(ending: Ending, is_guarded: bool) -> str | None:
    """Steps that barely move the mosaic's prediction may wreck that of the rest."""
    if guard.is_spoilt(ending.logits):
        return BAD_SCORES
    if not is_guarded:
        return None
    assert ending.source_logits is not None
    before, after = (guard.sketch(each).float() for each in (ending.source_logits, ending.logits))
    return DIVERGED if guard.change(ending.task, before, after) > guard.MOST_DRIFT else None


def _predict(job: Job, tiles: Tiles, adaptation: Adaptation, ending: Ending) -> Ending:
    """`passes` stays that of the adaptation, which is what `max_passes` caps."""
    reading, unadapted = adaptation.source.reading, Replica(job.model).module
    scene = adaptation.scene if ending.status == "adapted" else None
    container = adaptation.source.container
    others = [route for route, _ in tensors_in(container) if route != reading.reader.route]
    others = others if job.wants == "output" else []
    needs_source = job.wants == "source" or _is_guarded(adaptation)
    blends = _Blends(tiles)
    for place in tiles:
        source = Source(
            job.model, job.call.warped(partial(tiles.cut, place)), job.settings, reading
        )
        source.fitter = adaptation.source.fitter
        if not scene or others or needs_source:
            source.run(unadapted)
        if scene:
            scene.show(source)
            with torch.no_grad():
                blends.add("logits", place, job.method.on_tile(scene))
        else:
            blends.add("logits", place, source.logits)
        if scene and needs_source:
            values = source.logits.numel() / math.prod(tiles.sides) * math.prod(tiles.size)
            dtype = torch.float16 if values > _MOST_EXACT_VALUES else None
            blends.add("source", place, source.logits, dtype)
        for route, tensor in tensors_in(source.container) if others else ():
            if route in others and tensor.is_floating_point():
                blends.add(route, place, tensor)

    joined = blends.joined()
    logits = joined.pop("logits")
    ending = replace(ending, logits=logits, source_logits=joined.pop("source", logits))
    if job.wants != "output":
        return ending
    for route, tensor in joined.items():
        container = with_item(container, route, tensor)
    return replace(ending, output=reading.reader.write(container, logits))


class _Blends:
    """Maps are blended. Other tensors, such as a classifier's scores, are averaged."""

    def __init__(self, tiles: Tiles) -> None:
        self._tiles = tiles
        self._parts: dict[Any, Canvas | Tensor] = {}

    def add(
        self, key: str | Route, place: Place, tensor: Tensor, dtype: torch.dtype | None = None
    ) -> None:
        if key not in self._parts:
            is_map = tensor.ndim == 2 + len(place)
            blank = Canvas(self._tiles, tensor, dtype) if is_map else torch.zeros_like(tensor)
            self._parts[key] = blank
        part = self._parts[key]
        if isinstance(part, Canvas):
            part.add(place, tensor)
        else:
            part += tensor / len(self._tiles)

    def joined(self) -> dict[Any, Tensor]:
        return {
            key: part.blend if isinstance(part, Canvas) else part
            for key, part in self._parts.items()
        }
