"""Run an exported model: python run_onnx.py adaptive.onnx photo.jpg mask.png

It needs only onnxruntime, NumPy and Pillow.
"""

import sys

import numpy as np
import onnxruntime
from PIL import Image, ImageOps

model, photo, output = sys.argv[1:]
pixels = np.asarray(ImageOps.exif_transpose(Image.open(photo)).convert("RGB"))

mask, status = onnxruntime.InferenceSession(model).run(None, {"image": pixels})
Image.fromarray(mask.astype(np.uint8)).save(output)
print(["adapted", "unchanged", "fallback"][status], "with the classes", np.unique(mask))
