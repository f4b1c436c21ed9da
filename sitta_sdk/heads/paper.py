"""The paper's networks, on EfficientNet-B0, for one fixed set of classes."""

from __future__ import annotations

from torch import Tensor, nn

from sitta_sdk.adapters.sizes import rescale, resize, rounded_up

REFINER_ENCODER = "tu-efficientnet_b0.ra_in1k"
ESTIMATOR_ENCODER = "efficientnet_b0.ra_in1k"


class PaperRefiner(nn.Module):
    def __init__(self, classes: int, encoder: str, imagenet: bool) -> None:
        import segmentation_models_pytorch as smp

        super().__init__()
        weights = (True if encoder.startswith("tu-") else "imagenet") if imagenet else None
        self.unet = smp.Unet(encoder, encoder_weights=weights, in_channels=classes, classes=classes)

    def forward(self, probabilities: Tensor) -> Tensor:
        size = probabilities.shape[2:]
        logits = self.unet(resize(probabilities, rounded_up(size, 32)))
        return resize(logits.to(probabilities.dtype), size)


class PaperEstimator(nn.Module):
    """With a `side`, maps are first resized to that square."""

    def __init__(self, classes: int, encoder: str, side: int | None, imagenet: bool) -> None:
        import timm

        super().__init__()
        self.side = side
        self.backbone = timm.create_model(encoder, imagenet, in_chans=classes, num_classes=1)
        # timm sizes these weights by the number of outputs; for one, the sigmoid starts saturated.
        nn.init.zeros_(self.backbone.get_classifier().weight)

    def fitted(self, probabilities: Tensor) -> Tensor:
        return rescale(probabilities, (self.side, self.side)) if self.side else probabilities

    def forward(self, probabilities: Tensor) -> Tensor:
        return self.backbone(self.fitted(probabilities))[:, 0].to(probabilities.dtype).sigmoid()
