"""What each part of the default adds, on the tuning splits: python benchmarks/ablation.py"""

from __future__ import annotations

import argparse
from typing import Any

import results
import source_models
import splits

from sitta_sdk import compare
from sitta_sdk.methods.auto import Auto
from sitta_sdk.methods.doubt import Doubt

WITHOUT: dict[str, dict[str, Any]] = {
    "nothing": {},
    "the exit for few classes": {"content_shift": 0.0},
    "any statistics": {"early_mixing": 0.0, "deep_mixing": 0.0},
    "the deep means": {"deep_mixing": 0.0},
    "the smaller view's vote": {"smaller_vote": 0.0},
    "the flipped view": {"mirrored_vote": 0.0},
    "the larger view": {"larger_vote": 0.0},
    "the source's vote": {"source_vote": 0.0},
    "doubt of unsure classes": {"doubt": Doubt(unsure=0.0)},
    "doubt of the commonest class": {"doubt": Doubt(swollen=0.0)},
}
SAMPLES = {
    "camvid, 30 images": lambda: splits.tuning("camvid", 30),
    "voc-cnn, 50 images": lambda: splits.tuning("voc", 50),
    "retina, 6 images": lambda: splits.tuning("retina", 6),
    "retina, 3 clean images": lambda: splits.source("retina", held_out=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", nargs="+", choices=SAMPLES, default=list(SAMPLES))
    for sample in parser.parse_args().samples:
        base, segmenters = source_models.load(sample.partition(",")[0]), {}
        for name, changes in WITHOUT.items():
            vars(method := Auto()).update(changes)
            segmenters[name] = base.with_options(method=method)
        evaluations = compare(segmenters, SAMPLES[sample]()).evaluations
        rows = {
            name: {"gain": each.gain, "harmed": each.harmed} for name, each in evaluations.items()
        }
        results.update("ablation", sample, rows)


if __name__ == "__main__":
    main()
