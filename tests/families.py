"""Small untrained models from the real libraries. The contract suite runs over all of them."""

from collections.abc import Callable
from dataclasses import dataclass

import monai.networks.nets as monai
import segmentation_models_pytorch as smp
import torch
import toys
import transformers
from torch import nn
from torch.nn import functional as F
from torchvision.models import segmentation
from toys import Toy, calibrated, group_norm

from sitta_sdk.adapters.containers import tensors_in


def form(output):
    return type(output), [(route, t.shape, t.dtype) for route, t in tensors_in(output)]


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


def convnext():
    return transformers.ConvNextConfig(
        hidden_sizes=[8, 8, 16, 16],
        depths=[1] * 4,
        out_features=["stage1", "stage2", "stage3", "stage4"],
        initializer_range=0.3,
    )


def upernet():
    config = transformers.UperNetConfig(
        backbone_config=convnext(),
        hidden_size=8,
        auxiliary_in_channels=16,
        auxiliary_channels=8,
        num_labels=5,
        initializer_range=0.3,
    )
    return transformers.UperNetForSemanticSegmentation(config)


VIT = {
    "hidden_size": 16,
    "num_hidden_layers": 4,
    "num_attention_heads": 1,
    "image_size": 64,
    "num_labels": 5,
    "initializer_range": 0.3,
}


def dpt():
    config = transformers.DPTConfig(
        **VIT,
        intermediate_size=16,
        backbone_out_indices=[0, 1, 2, 3],
        neck_hidden_sizes=[8] * 4,
        fusion_hidden_size=8,
    )
    return transformers.DPTForSemanticSegmentation(config)


def beit():
    config = transformers.BeitConfig(
        **VIT,
        intermediate_size=16,
        out_indices=[1, 2, 3, 4],
        auxiliary_channels=8,
        add_fpn=True,
        use_relative_position_bias=True,
    )
    return transformers.BeitForSemanticSegmentation(config)


def mask2former():
    widths = dict.fromkeys(
        [
            "feature_size",
            "mask_feature_size",
            "hidden_dim",
            "encoder_feedforward_dim",
            "dim_feedforward",
        ],
        32,
    )
    config = transformers.Mask2FormerConfig(
        backbone_config=convnext(),
        **widths,
        encoder_layers=1,
        decoder_layers=2,
        num_attention_heads=1,
        num_queries=6,
        num_labels=5,
        init_std=0.3,
    )
    return transformers.Mask2FormerForUniversalSegmentation(config)


def eomt():
    config = transformers.EomtConfig(**VIT, num_blocks=1, num_queries=6, mlp_ratio=1)
    return transformers.EomtForUniversalSegmentation(config)


def query_scores(processor):
    """As the library's own processor makes them."""

    def scores(output):
        sizes = [(64, 64)] * len(output.class_queries_logits)
        found = processor.post_process_semantic_segmentation(
            output, sizes, return_segmentation_scores=True
        )
        return torch.stack([each.segmentation_scores for each in found])

    return {"scores": scores, "activate": lambda scores: scores / scores.sum(1, keepdim=True)}


def medical(axes):
    shape = {"size": (32, 32) if axes == 2 else (16, 16, 16), "channels": 1}
    return {
        f"monai-unet-{axes}d": real(lambda: monai.UNet(axes, 1, 3, (4, 8, 8), (2, 2)), **shape),
        f"segresnet-{axes}d": real(
            lambda: monai.SegResNet(axes, 8, 1, 3, blocks_down=(1, 1), blocks_up=(1,)), **shape
        ),
        f"dynunet-{axes}d": real(
            lambda: monai.DynUNet(
                axes, 1, 3, [3] * 3, [1, 2, 2], [2, 2], [4, 8, 8], deep_supervision=True
            ),
            **shape,
        ),
        f"unet++-{axes}d": real(
            lambda: monai.BasicUNetPlusPlus(axes, 1, 3, [4] * 6, deep_supervision=True),
            (32, 32) if axes == 2 else (32, 16, 16),
            1,
            scores=lambda output: output[-1],
        ),
    }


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
    **{
        build.__name__: real(build, scores=lambda output: output.logits)
        for build in (segformer, upernet, dpt, beit)
    },
    "mask2former": real(mask2former, **query_scores(transformers.Mask2FormerImageProcessor())),
    "eomt": real(
        eomt,
        **query_scores(
            transformers.EomtImageProcessor(size={"shortest_edge": 64, "longest_edge": 64})
        ),
    ),
    **medical(2),
    **medical(3),
}
