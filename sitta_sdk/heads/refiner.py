"""The mask refiner."""

from __future__ import annotations

from torch import Tensor

from sitta_sdk.heads.base import Head
from sitta_sdk.heads.paper import REFINER_ENCODER, PaperRefiner
from sitta_sdk.heads.universal import UniversalRefiner


class MaskRefiner(Head):
    """Mends a predicted mask, without seeing the image. Get one with `from_pretrained`.

    Args:
        classes: for the paper's U-Net, its class count. None makes the universal network, which
            takes softmax probabilities of any class count, or one channel of a sigmoid.
        encoder: smp's name for the U-Net's encoder.
        imagenet: whether that encoder starts from ImageNet weights, which are downloaded.
    """

    kind = "refiner"

    def __init__(
        self, classes: int | None = None, *, encoder: str = REFINER_ENCODER, imagenet: bool = False
    ) -> None:
        super().__init__(classes, **{"encoder": encoder} if classes else {})
        self.network = PaperRefiner(classes, encoder, imagenet) if classes else UniversalRefiner()

    def forward(self, probabilities: Tensor) -> Tensor:
        """Probabilities (B, C, H, W) to refined logits (B, C, H, W)."""
        return self._run(probabilities)
