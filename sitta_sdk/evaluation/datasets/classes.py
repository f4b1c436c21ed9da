"""The classes of the published datasets."""

from torchvision.datasets import Cityscapes

# fmt: off
VOC_NAMES = (
    "background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair",
    "cow", "dining table", "dog", "horse", "motorbike", "person", "potted plant", "sheep", "sofa",
    "train", "tv monitor",
)
# COCO's category ids of the VOC classes from 1 on.
VOC_IN_COCO = (5, 2, 16, 9, 44, 6, 3, 17, 62, 21, 67, 18, 19, 4, 1, 64, 20, 63, 7, 72)
CAMVID_NAMES = (
    "sky", "building", "pole", "road", "pavement", "tree", "sign", "fence", "car", "pedestrian",
    "bicyclist",
)
# fmt: on

_TRAINED = [label for label in Cityscapes.classes if not label.ignore_in_eval]
CITYSCAPES_NAMES = tuple(label.name for label in _TRAINED)
# From label ids to the 19 training classes. GTA5 shares the ids, and has 34 for number plates.
CITYSCAPES_IDS = dict.fromkeys(range(35), 255) | {label.id: label.train_id for label in _TRAINED}
