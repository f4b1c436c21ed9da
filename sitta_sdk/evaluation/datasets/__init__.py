"""Labelled images from folders and from the published layouts of common datasets."""

from sitta_sdk.evaluation.datasets.coco import Coco
from sitta_sdk.evaluation.datasets.folders import ImageFolder
from sitta_sdk.evaluation.datasets.layouts import (
    acdc,
    camvid,
    cityscapes,
    corrupted_archive,
    gta5,
    voc,
)

__all__ = [
    "Coco",
    "ImageFolder",
    "acdc",
    "camvid",
    "cityscapes",
    "corrupted_archive",
    "gta5",
    "voc",
]
