"""Tune on one folder and evaluate on another: python tune_and_evaluate.py SOURCE TEST

Each holds images/ and masks/, here with Pascal VOC's classes.
"""

import sys
from pathlib import Path

from sitta_sdk import TTASegmenter, evaluate, tune
from sitta_sdk.adapters.zoo import load_model
from sitta_sdk.evaluation.datasets import ImageFolder

source, test = (ImageFolder(Path(root, "images"), Path(root, "masks")) for root in sys.argv[1:])
demo = load_model("smp:segmenter-demo")
segmenter = TTASegmenter(demo.model, preprocess=demo.preprocess)

tuned = tune(segmenter, source, methods=["auto", "stats"], corruptions=["fog"], severities=[3])
print(tuned.trials)
tuned.save_settings("my-tta")

print(evaluate(TTASegmenter.from_settings(demo.model, "my-tta"), test))
