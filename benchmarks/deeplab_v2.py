"""The paper's GTA5 model: DeepLabV2 on ResNet-101, with the keys of naver/oasis's checkpoints."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import resnet101

from sitta_sdk import Preprocess

PREPROCESS = Preprocess(mean=(104.007, 116.669, 122.679), scale=1, channel_order="bgr")


class DeepLabV2(nn.Sequential):
    def __init__(self, classes: int = 19) -> None:
        super().__init__()
        resnet = resnet101(replace_stride_with_dilation=[False, True, True])
        resnet.maxpool.ceil_mode = True
        # Unlike torchvision's, it strides in the 1×1 convolution and dilates first blocks fully.
        resnet.layer2[0].conv1.stride, resnet.layer2[0].conv2.stride = (2, 2), (1, 1)
        for layer, dilation in ((resnet.layer3, 2), (resnet.layer4, 4)):
            layer[0].conv2.dilation = layer[0].conv2.padding = (dilation, dilation)
        for name, child in list(resnet.named_children())[:-2]:
            self.add_module(name, child)
        self.add_module("layer5", _Classifier(classes))

    def forward(self, image: Tensor) -> Tensor:
        logits = super().forward(image)
        return F.interpolate(logits, image.shape[2:], mode="bilinear", align_corners=True)


class _Classifier(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.conv2d_list = nn.ModuleList(
            nn.Conv2d(2048, classes, 3, padding=rate, dilation=rate) for rate in (6, 12, 18, 24)
        )

    def forward(self, features: Tensor) -> Tensor:
        # The checkpoint holds four branches, but was trained with the first two alone.
        return self.conv2d_list[0](features) + self.conv2d_list[1](features)


def load_weights(model: nn.Module, path: Path) -> nn.Module:
    weights = torch.load(path, map_location="cpu", weights_only=True)
    model.load_state_dict({key.removeprefix("module."): value for key, value in weights.items()})
    return model
