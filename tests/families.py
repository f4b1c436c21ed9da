"""Small untrained models from the real libraries. The contract suite runs over all of them."""

from collections.abc import Callable
from dataclasses import dataclass

import segmentation_models_pytorch as smp
import toys
import transformers
from torch import nn
from torch.nn import functional as F
from torchvision.models import segmentation
from toys import Toy, calibrated, group_norm


def softmax(scores):
    return scores.softmax(1)


@dataclass(frozen=True)
class Family:
    """`scores` and `activate` are how a user of the bare model reads its output."""

    build: Callable
    scores: Callable = lambda output: output
    activate: Callable = softmax
    channels: int = 3
    size: tuple = (32, 40)

    def images(self, batch):
        return toys.images(batch, self.channels, self.size)

    def probabilities(self, output, images):
        mode = "bilinear" if images.ndim == 4 else "trilinear"
        return self.activate(F.interpolate(self.scores(output), images.shape[2:], mode=mode))


def real(build, size=(64, 64), channels=3, **reading):
    return Family(
        lambda: calibrated(build, channels, size), size=size, channels=channels, **reading
    )


def segformer():
    config = transformers.SegformerConfig(
        num_labels=5,
        hidden_sizes=[8, 8, 16, 16],
        depths=[1] * 4,
        num_attention_heads=[1] * 4,
        decoder_hidden_size=16,
        initializer_range=0.3,
    )
    return transformers.SegformerForSemanticSegmentation(config)


def small_smp(architecture=smp.Unet, **options):
    return architecture("tu-test_resnet", encoder_weights=None, **{"classes": 3} | options)


TOYS = {
    "tensor": Family(Toy),
    "no-batch-norm": Family(lambda: Toy(norm=group_norm, channels=1), channels=1),
    "no-norm": Family(lambda: Toy(norm=nn.Identity)),
    "tuple": Family(lambda: Toy(finish=lambda z: (z.mean((2, 3)), z)), lambda output: output[1]),
    "softmax": Family(lambda: Toy(finish=softmax), activate=lambda scores: scores),
    "log-softmax": Family(lambda: Toy(finish=nn.LogSoftmax(1)), activate=lambda z: z.exp()),
    "binary": Family(lambda: Toy(1), activate=F.sigmoid),
    "sigmoids": Family(lambda: Toy(3, finish=F.sigmoid), activate=lambda scores: scores),
}
FAMILIES = TOYS | {
    "torchvision": real(
        lambda: segmentation.deeplabv3_mobilenet_v3_large(
            weights_backbone=None, num_classes=5, aux_loss=True
        ),
        scores=lambda output: output["out"],
    ),
    "smp": real(lambda: small_smp(smp.FPN, aux_params={"classes": 2}), scores=lambda out: out[0]),
    "segformer": real(segformer, scores=lambda output: output.logits),
}
