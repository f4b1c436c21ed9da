"""Adapt a 3D MONAI network to each window of a volume. Load your own weights into it first."""

import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet

from sitta_sdk import TTASegmenter

model = TTASegmenter(UNet(3, in_channels=1, out_channels=4, channels=(8, 16), strides=(2,)))
volume = torch.randn(1, 1, 32, 48, 48)

scores = sliding_window_inference(volume, roi_size=(32, 32, 32), sw_batch_size=2, predictor=model)
print(scores.argmax(1).shape)
