"""The protocol between the engine and a method. It is provisional."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from sitta_sdk.engine.scene import Scene


class Method:
    """What to prepare and what to minimise. One object serves many images and threads at once.

    Attributes:
        name: shown in reports.
        defaults: the method's `steps`, `lr`, `params`, `loss` and `head`. An option that is
            not listed is one that the method does not use, and is refused.
        revision: changes with the algorithm, so that stored results are not mixed with new ones.
        search_space: the learning rates that `tune` tries, for each value of `params`.
        reach: with `lr=None`, how far one step should move the prediction, from 0 to 1.
        steps_if_needed: for a method with no steps by default, how many it takes if the user
            gives `lr`, `params` or `loss`, or if the model's output cannot be written to.
        passes_per_step: forward and backward passes, for `max_passes`.
        needs_source: whether the method reads `scene.source` or watches the source pass. If not,
            `forward` saves that pass, unless the method's own `reach_on` is to be called.
        differentiates: what the logits given to `loss` carry gradients to. "image" includes the
            parameters, and "nothing" spares the memory if `loss` only learns on other views.
    """

    name: ClassVar[str] = "custom"
    defaults: ClassVar[Mapping[str, Any]] = {"steps": 4, "lr": None, "params": None}
    revision: ClassVar[int | None] = None
    search_space: ClassVar[Mapping[str, Sequence[float]]] = {}
    reach: float = 0.02
    steps_if_needed: ClassVar[int] = 0
    passes_per_step: ClassVar[int] = 2
    needs_source: ClassVar[bool] = True
    differentiates: ClassVar[Literal["nothing", "parameters", "image"]] = "parameters"

    def check(self, model: nn.Module) -> None:
        """Raise a ValueError if the method cannot work on this model."""

    def watch(
        self, model: nn.Module, kept: dict[str, Any]
    ) -> contextlib.AbstractContextManager[None]:
        """A context around the source pass, to observe it for free. `kept` goes to the scene."""
        return contextlib.nullcontext()

    def prepare(self, scene: Scene) -> Tensor | None:
        """Run once an image, without gradients: change `scene.model`, or fill `scene.kept`.

        Logits that are returned, shaped like `scene.raw_source`, are the answer if no step follows.
        """
        return None

    def reach_on(self, scene: Scene) -> Tensor | float:
        """The reach for this image, if the method can tell how much there is to mend."""
        return self.reach

    def on_tile(self, scene: Scene) -> Tensor:
        """With `tile`, the logits of the tile that `scene` now shows, by the adapted model."""
        return scene.run(scene.image)[0]

    def loss(self, scene: Scene, logits: Tensor) -> Tensor:
        """The scalar to minimise, given the current logits of `scene.image` at its size."""
        raise NotImplementedError(f"{type(self).__name__} takes steps, so it must define `loss`.")
