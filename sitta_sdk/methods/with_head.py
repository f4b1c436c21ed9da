"""What the methods with a trained head share."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor

import sitta_sdk
from sitta_sdk.engine.method import Method
from sitta_sdk.engine.replica import Replica
from sitta_sdk.engine.scene import Scene

if TYPE_CHECKING:
    from sitta_sdk.heads.base import Head


class MethodWithHead(Method):
    """`head_class` is a public name, looked up late so that heads load only when they are used."""

    head_class: ClassVar[str]

    def __init__(self, head: Any = None) -> None:
        kind = getattr(sitta_sdk, self.head_class)
        self.head: Head = kind.given(self.defaults["head"] if head is None else head)

    def private_head(self, scene: Scene, logits: Tensor) -> Any:
        """A frozen copy in eval mode beside the image, so that the user's head is untouched."""
        if "head" not in scene.kept:
            self.head.check_classes(logits.shape[1])
            replica = Replica(self.head)
            for original in replica.originals():
                if original.is_floating_point():
                    replica.put(original, replica.tensor(original).to(logits))
            scene.kept["head"] = replica.module
        return scene.kept["head"]

    def maps(self, scene: Scene, logits: Tensor) -> Tensor:
        """The prediction as a head's batch: a volume's slices, and independent labels, apart."""
        maps = scene.task.probabilities(logits)
        maps = maps[0].movedim(1, 0) if maps.ndim == 5 else maps
        return scene.task.contests(maps) if self.head.classes is None else maps

    def unmapped(self, maps: Tensor, like: Tensor) -> Tensor:
        """The inverse of the rearrangement in `maps`."""
        maps = maps.reshape(-1, like.shape[1], *like.shape[-2:])
        return maps.movedim(0, 1)[None] if like.ndim == 5 else maps
