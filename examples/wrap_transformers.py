"""Wrap a transformers segmenter inside its pipeline. Use `from_pretrained` for a trained one."""

import transformers
from PIL import Image
from skimage import data

from sitta_sdk import TTASegmenter

model = transformers.SegformerForSemanticSegmentation(transformers.SegformerConfig(num_labels=3))
processor = transformers.SegformerImageProcessor(size={"height": 128, "width": 128})

segment = transformers.pipeline("image-segmentation", model, image_processor=processor)
segment.model = TTASegmenter(segment.model)
print([part["label"] for part in segment(Image.fromarray(data.chelsea()))])
