"""Wrap a torchvision segmenter. Pass weights="DEFAULT" for the trained one."""

import torch
from torchvision.models.segmentation import lraspp_mobilenet_v3_large

from sitta_sdk import TTASegmenter

model = TTASegmenter(lraspp_mobilenet_v3_large(weights=None, weights_backbone=None))
images = torch.randn(2, 3, 128, 160)

print(model(images)["out"].shape)  # the model's own call and output
print(model.adapt(images).reports[0].reason)
