"""Wrap the bundled segmentation-models-pytorch model, mend a noisy photo, and draw the result."""

import segmentation_models_pytorch as smp
from skimage import data

from sitta_sdk import Preprocess, TTASegmenter, draw
from sitta_sdk.bundled import bundled_models
from sitta_sdk.evaluation.corruptions import corrupt

model = smp.from_pretrained(str(bundled_models()["segmenter-demo"]), encoder_weights=None)
preprocess = Preprocess(size=288, mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))
segmenter = TTASegmenter(model, preprocess=preprocess)

photo = corrupt(data.chelsea(), "gaussian_noise", 3)
result = segmenter.predict(photo)
print(result.reports[0].reason)
draw(result, photo, "cat.png")
