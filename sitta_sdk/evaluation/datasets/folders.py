"""Datasets of image files and mask files."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from sitta_sdk.evaluation.datasets.base import About, LabelledImages
from sitta_sdk.evaluation.datasets.classes import CITYSCAPES_IDS, CITYSCAPES_NAMES
from sitta_sdk.evaluation.datasets.masks import Encoding, Labels, opened
from sitta_sdk.evaluation.datasets.pairing import image_files, pair
from sitta_sdk.evaluation.metrics import VOID
from sitta_sdk.files import PathLike
from sitta_sdk.images import read_pixels


@dataclass(eq=False, repr=False)
class FilePairs(LabelledImages):
    """Files that are already paired. `size` is (height, width) to resize both to."""

    images: Sequence[Path]
    masks: Sequence[Path]
    labels: Labels
    class_names: Sequence[str] | None = None
    size: tuple[int, int] | None = None
    encoding: Encoding = Encoding()  # noqa: RUF009
    # Published labels were drawn on the stored pixels, whatever the EXIF orientation says.
    upright: bool = False

    def __post_init__(self) -> None:
        self.scored_classes = self.labels.classes
        for path in (*self.images, *self.masks):
            if not path.is_file():
                raise FileNotFoundError(f"{path} is missing from the dataset. Unpack it again.")

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        with opened(self.images[index]) as image:
            pixels = read_pixels(image, upright=self.upright)
        mask = self._mask(index, pixels.shape[:2])
        return resized_pair(pixels, mask, self.size) if self.size else (pixels, mask)

    def about(self, index: int) -> About:
        return About(str(self.masks[index]), index)

    def _mask(self, index: int, size: tuple[int, ...]) -> np.ndarray:
        path = self.masks[index]
        return self.labels(self._of_size(self.encoding.read(path), path, index, size), path)

    def _of_size(
        self, values: np.ndarray, path: Path, index: int, size: tuple[int, ...]
    ) -> np.ndarray:
        if values.shape != size:
            raise ValueError(
                f"{path} is {values.shape[1]}×{values.shape[0]}, but its image "
                f"{self.images[index]} is {size[1]}×{size[0]}. Save both at one size and "
                "orientation."
            )
        return values


class ImageFolder(FilePairs):
    """A folder of images and a folder of masks, paired by name; subfolders must match too.

    Args:
        images, masks: the folders, which may be the same one if `mask_suffix` is given.
        mask_suffix: take only the masks whose names end so, such as "_1stHO".
        label_map: from the masks' values to classes, with 255 for void; or "cityscapes".
        void: the value to ignore. By default 255, except in a set of black and white masks.
        classes: score only these classes, and ignore the pixels of the others.
        valid: a folder of masks that are zero wherever nothing is to be judged.
        size: (height, width) to resize images and masks to.
    """

    def __init__(
        self,
        images: PathLike,
        masks: PathLike,
        *,
        mask_suffix: str = "",
        label_map: Mapping[int, int] | str | None = None,
        void: int | None = None,
        classes: Collection[int] | None = None,
        valid: PathLike | None = None,
        size: tuple[int, int] | None = None,
    ) -> None:
        names = None
        if isinstance(label_map, str):
            if label_map != "cityscapes":
                raise ValueError(f'Unknown label map {label_map!r}. Give "cityscapes" or a dict.')
            label_map, names = CITYSCAPES_IDS, CITYSCAPES_NAMES
        image_paths, mask_paths = paired_files(Path(images), Path(masks), mask_suffix)
        # A label map or a void of 255 speaks of the values as they are stored.
        encoding = Encoding.of(mask_paths)
        if label_map is not None or void == 255:
            encoding = Encoding()
        labels = Labels(label_map, void, classes)
        super().__init__(image_paths, mask_paths, labels, names, size, encoding, upright=True)
        self.regions: list[Path] = []
        if valid is not None:
            regions = image_files(Path(valid))
            self.regions = pair(image_paths, Path(images), regions, Path(valid), "valid region")
            self.region_encoding = Encoding.of(self.regions)

    def _mask(self, index: int, size: tuple[int, ...]) -> np.ndarray:
        mask = super()._mask(index, size)
        if self.regions:
            path = self.regions[index]
            mask[self._of_size(self.region_encoding.read(path), path, index, size) == 0] = VOID
        return mask


def paired_files(images: Path, masks: Path, mask_suffix: str = "") -> tuple[list[Path], list[Path]]:
    mask_paths = [path for path in image_files(masks) if path.stem.endswith(mask_suffix)]
    taken = {path.resolve() for path in mask_paths}
    image_paths = [path for path in image_files(images) if path.resolve() not in taken]
    if not image_paths:
        raise ValueError(
            f"{images} holds no images beside masks. Check the path; if images and masks share "
            "a folder, tell them apart with `mask_suffix` (--mask-suffix)."
        )
    return image_paths, pair(image_paths, images, mask_paths, masks, "mask")


def resized_pair(
    pixels: np.ndarray, mask: np.ndarray, size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """Bicubic for the image and nearest for the mask, as in the paper's evaluation."""
    image = Image.fromarray(pixels).resize(size[::-1], Image.Resampling.BICUBIC)
    labels = Image.fromarray(mask.astype(np.int32)).resize(size[::-1], Image.Resampling.NEAREST)
    return np.array(image), np.array(labels, dtype=np.int64)
