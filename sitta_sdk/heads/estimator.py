"""The IoU estimator."""

from __future__ import annotations

from torch import Tensor

from sitta_sdk.heads.base import Head
from sitta_sdk.heads.paper import ESTIMATOR_ENCODER, PaperEstimator
from sitta_sdk.heads.universal import UniversalEstimator


class IoUEstimator(Head):
    """Scores a predicted mask without labels or image. Get one with `from_pretrained`.

    Args:
        classes: for the paper's EfficientNet, its class count. None makes the universal network,
            which takes softmax probabilities of any class count, or one channel of a sigmoid.
        encoder: timm's name for that EfficientNet.
        side: the square that its input is resized to; None keeps the size.
        target: "miou", or "iou_loss" for one converted from the paper's checkpoints.
        imagenet: whether the EfficientNet starts from ImageNet weights, which are downloaded.
    """

    kind = "estimator"

    def __init__(
        self,
        classes: int | None = None,
        *,
        encoder: str = ESTIMATOR_ENCODER,
        side: int | None = 224,
        target: str = "miou",
        imagenet: bool = False,
    ) -> None:
        fixed = {"encoder": encoder, "side": side} if classes else {}
        super().__init__(classes, target=target, **fixed)
        self.network = (
            PaperEstimator(classes, encoder, side, imagenet) if classes else UniversalEstimator()
        )

    def forward(self, probabilities: Tensor) -> Tensor:
        """Probabilities (B, C, H, W) to each image's estimated mIoU (B,), from 0 to 1."""
        if self.config["target"] != "miou":
            raise ValueError(
                "This estimator predicts the soft IoU loss, not mIoU, so it serves "
                'method="diou" only. For a score, use "diou-universal" or train your own.'
            )
        return self._run(probabilities)

    def loss(self, probabilities: Tensor) -> Tensor:
        """What "diou" minimises, for each image."""
        estimate = self._run(probabilities)
        return 1 - estimate if self.config["target"] == "miou" else estimate

    def _added_since(self, version: int) -> dict[str, Tensor]:
        if version >= 2 or not isinstance(self.network, UniversalEstimator):
            return {}
        added = self.network.neutral_additions()
        return {f"network.{name}": weight for name, weight in added.items()}
