"""Export the self-adapting demo model, from pixels to mask. run_onnx.py runs the file."""

from dataclasses import replace

from skimage import data

from sitta_sdk import TTASegmenter
from sitta_sdk.adapters.zoo import load_model

demo = load_model("smp:segmenter-demo")
preprocess = replace(demo.preprocess, size=(288, 384))
segmenter = TTASegmenter(demo.model, "stats", preprocess=preprocess)

segmenter.export_onnx("adaptive.onnx", data.chelsea(), include_preprocessing=True)
print("Wrote adaptive.onnx")
