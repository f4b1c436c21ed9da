"""Finding image files, and matching masks to images by name."""

from __future__ import annotations

import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from PIL import Image

_CLUTTER = re.compile(r"\..*|__MACOSX|thumbs\.db|.*\.(ini|jsonl?|txt|xml|csv|md)", re.IGNORECASE)
# A last word such as "_manual1" or "-mask". A number is part of the name, never a suffix.
_SUFFIX = re.compile(r"[-_. ]+(?![0-9]+$)[^-_. /]+$")


def is_image_file(path: Path) -> bool:
    is_readable = Image.registered_extensions().get(path.suffix.lower()) in Image.OPEN
    return is_readable and not _CLUTTER.fullmatch(path.name)


def image_files(folder: Path) -> list[Path]:
    """The image files in and below `folder`, sorted, without hidden, system and text files."""
    if not folder.is_dir():
        raise FileNotFoundError(f"{folder} is not a folder. Check the path.")
    images: list[Path] = []
    others: list[Path] = []
    for path in sorted(folder.iterdir()):
        if _CLUTTER.fullmatch(path.name):
            continue
        if path.is_dir():
            images += image_files(path)
        else:
            (images if is_image_file(path) else others).append(path)
    if others:
        warnings.warn(
            f"Left out {len(others)} files in {folder} that are no images, such as "
            f"{others[0].name}.",
            stacklevel=2,
        )
    return images


def pair(
    images: Sequence[Path], image_root: Path, masks: Sequence[Path], mask_root: Path, kind: str
) -> list[Path]:
    """The one file of `masks` for each image: "a.png" or "a_mask.png" for "a.jpg".

    An image's own suffix is dropped too ("21_training" and "21_manual1") if it follows a number,
    or if all images have it.
    """
    names = [_name(path, image_root) for path in images]
    suffixes = {name[len(_SUFFIX.sub("", name)) :] for name in names}
    exact, shortened = defaultdict(list), defaultdict(list)
    for path, name in zip(images, names, strict=True):
        exact[name].append(path)
        short = _SUFFIX.sub("", name)
        if short[-1:].isdigit() or (len(suffixes) == 1 and len(names) > 1):
            shortened[short].append(path)

    found: dict[Path, Path] = {}
    for mask in masks:
        name = _name(mask, mask_root)
        while not (owners := exact.get(name) or shortened.get(name)) and _SUFFIX.search(name):
            name = _SUFFIX.sub("", name)
        if not owners:
            raise ValueError(f"The {kind} {mask} has no image in {image_root}. Add or remove one.")
        if len(owners) > 1:
            raise ValueError(
                f"The {kind} {mask} fits both {owners[0]} and {owners[1]}. Rename or remove one."
            )
        if found.setdefault(owners[0], mask) != mask:
            raise ValueError(
                f"The image {owners[0]} has two {kind}s: {found[owners[0]]} and {mask}. Remove "
                "one, or choose by the end of the name with `mask_suffix` (--mask-suffix)."
            )
    for image in images:
        if image not in found:
            raise ValueError(f"The image {image} has no {kind} in {mask_root}. Add or remove one.")
    return [found[image] for image in images]


def _name(path: Path, root: Path) -> str:
    # macOS and Linux spell accented letters differently in file names.
    return unicodedata.normalize("NFC", path.relative_to(root).with_suffix("").as_posix())
