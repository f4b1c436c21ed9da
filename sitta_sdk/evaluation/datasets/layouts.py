"""Published datasets, in the folders that their archives unpack to.

`size` is (height, width) to resize images and masks to.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from torchvision import datasets

from sitta_sdk.evaluation.datasets import classes
from sitta_sdk.evaluation.datasets.base import About
from sitta_sdk.evaluation.datasets.folders import FilePairs, paired_files
from sitta_sdk.evaluation.datasets.masks import Labels
from sitta_sdk.evaluation.datasets.pairing import image_files
from sitta_sdk.files import PathLike

Size = tuple[int, int] | None

ACDC_CONDITIONS = ("fog", "night", "rain", "snow")
_ARCHIVE_NAME = re.compile(r"(?:(?P<corruption>.+)_s(?P<severity>[1-5])_)?(?P<number>\d+)")


def voc(root: PathLike, split: str = "val", *, size: Size = None) -> FilePairs:
    """Pascal VOC 2012; `root` holds VOCdevkit/."""
    expect(root, "Pascal VOC 2012", f"VOCdevkit/VOC2012/ImageSets/Segmentation/{split}.txt")
    found = datasets.VOCSegmentation(str(root), image_set=split)
    images, masks = ([Path(name) for name in names] for names in (found.images, found.masks))
    return FilePairs(images, masks, Labels(), classes.VOC_NAMES, size)


def cityscapes(root: PathLike, split: str = "val", *, size: Size = None) -> FilePairs:
    """Cityscapes with its 19 training classes; `root` holds leftImg8bit/ and gtFine/."""
    # Not torchvision's class: it lists files in the disk's order, and takes clutter for images.
    folders = expect(root, "Cityscapes", f"leftImg8bit/{split}", f"gtFine/{split}")
    images, masks = paired_files(folders[0], folders[1], "_labelIds")
    return FilePairs(images, masks, Labels(classes.CITYSCAPES_IDS), classes.CITYSCAPES_NAMES, size)


def acdc(
    root: PathLike,
    split: str = "train+val",
    *,
    conditions: Sequence[str] = ACDC_CONDITIONS,
    size: Size = None,
) -> FilePairs:
    """ACDC; `root` holds rgb_anon/ and gt/, and `split` is "train", "val" or "train+val"."""
    images, masks = [], []
    for part in (f"{name}/{each}" for name in conditions for each in split.split("+")):
        image_folder, mask_folder = expect(root, "ACDC", f"rgb_anon/{part}", f"gt/{part}")
        for image in image_files(image_folder):
            name = image.name.replace("_rgb_anon", "_gt_labelTrainIds")
            images.append(image)
            masks.append(mask_folder / image.relative_to(image_folder).with_name(name))
    return FilePairs(images, masks, Labels(), classes.CITYSCAPES_NAMES, size)


def gta5(root: PathLike, *, size: Size = None) -> FilePairs:
    """GTA5 with Cityscapes' 19 classes; `root` holds images/ and labels/."""
    image_folder, mask_folder = expect(root, "GTA5", "images", "labels")
    images, masks = paired_files(image_folder, mask_folder)
    return FilePairs(images, masks, Labels(classes.CITYSCAPES_IDS), classes.CITYSCAPES_NAMES, size)


def camvid(
    root: PathLike, split: str = "test", *, sequence: str = "", size: Size = None
) -> FilePairs:
    """CamVid in SegNet's layout (test/ and testannot/, and so on), with 11 classes.

    `split` may join several, as in "train+val+test". `sequence` keeps one video, such as "0001TP".
    """
    pairs = []
    for part in split.split("+"):
        image_folder, mask_folder = expect(root, "CamVid", part, f"{part}annot")
        files = paired_files(image_folder, mask_folder)
        pairs += [each for each in zip(*files, strict=True) if each[0].name.startswith(sequence)]
    if not pairs:
        raise ValueError(f"CamVid's {split} has no frame of sequence {sequence!r}. Check the name.")
    images, masks = zip(*sorted(pairs, key=lambda each: each[0].name), strict=True)
    return FilePairs(images, masks, Labels(void=11), classes.CAMVID_NAMES, size)


class _Archive(FilePairs):
    def about(self, index: int) -> About:
        name = _archive_name(self.images[index])
        corruption = (name["corruption"] or "clean").removesuffix("_compression")
        return About(
            str(self.images[index]), int(name["number"]), corruption, int(name["severity"] or 0)
        )


def corrupted_archive(root: PathLike, *, size: Size = None) -> FilePairs:
    """The GTA5-C or COCO-C archive of the paper's authors; `root` holds images/ and labels/."""
    image_folder, label_folder = expect(root, "GTA5-C or COCO-C", "images", "labels")
    images = image_files(image_folder)
    masks = [label_folder / f"{_archive_name(image)['number']}.png" for image in images]
    return _Archive(images, masks, Labels(), size=size)


def _archive_name(image: Path) -> re.Match[str]:
    name = _ARCHIVE_NAME.fullmatch(image.stem)
    if name is None:
        raise ValueError(f"{image} is named neither like 7.png nor like fog_s3_7.png. Remove it.")
    return name


def expect(root: PathLike, dataset: str, *parts: str) -> list[Path]:
    """The paths of `parts` under `root`, which must exist."""
    paths = [Path(root) / part for part in parts]
    for path in paths:
        if not path.exists():
            raise FileNotFoundError(
                f"{path} does not exist. For {dataset}, give the folder that holds "
                f"{' and '.join(parts)}."
            )
    return paths
