"""Masks as people save them, read as class indices."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from sitta_sdk.evaluation.metrics import VOID

Colour = tuple[int, int, int]

USUAL_VOID = 255
_WHITES = (255, 65535)
# Darker greys are class indices, not a colour that someone chose to see.
_VISIBLE = 64


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Image.Image]:
    """Open an image file; any fault of decoding it names the file."""
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} cannot be read: {error}. Replace or remove it.") from error


def palette_of(image: Image.Image) -> np.ndarray:
    return np.reshape(image.getpalette("RGB") or [], (-1, 3)).astype(np.int64)


def mask_values(image: Image.Image, name: object) -> np.ndarray:
    """The numbers in a mask: indices of a colour palette, or else grey values."""
    if image.format == "JPEG" or getattr(image, "n_frames", 1) > 1:
        kind = "a JPEG, whose compression alters labels" if image.format == "JPEG" else "a stack"
        raise ValueError(f"The mask {name} is {kind}. Save it as a single PNG.")
    image = ImageOps.exif_transpose(image)
    values = np.asarray(image)
    if image.mode == "P" and _is_grey(palette_of(image)):
        # Encoders renumber a grey image's values when they write it with a palette.
        values = np.asarray(image.convert("RGBA"))[..., 0]
    elif values.ndim == 3:
        colour = np.asarray(image.convert("RGBA"))
        drawn_in_alpha = np.ptp(colour[..., 3]) > 0 and np.ptp(colour[..., 0]) == 0
        if drawn_in_alpha or not _is_grey(colour[..., :3]):
            raise ValueError(
                f"The mask {name} holds colours or transparency but no palette, so its classes "
                "are unknown. Save it with class indices, as a grey or palette PNG."
            )
        values = colour[..., 0]
    return whole_numbers(values, name)


def whole_numbers(values: np.ndarray, name: object) -> np.ndarray:
    if values.dtype.kind == "f" and not np.array_equal(values, values.round()):
        raise ValueError(
            f"The mask {name} holds fractions. Give class indices, not scaled or interpolated."
        )
    return values.astype(np.int64)


def white_of(masks: Iterable[np.ndarray]) -> int | None:
    """255 (or 65535) if that and 0 are the only values in all the masks."""
    seen: set[int] = set()
    for mask in masks:
        seen |= set(np.unique(mask).tolist()) - {0}
        if len(seen) > 1 or seen - set(_WHITES):
            return None
    return next(iter(seen), None)


def _is_grey(colours: np.ndarray) -> bool:
    return bool((colours == colours[..., :1]).all())


@dataclass(frozen=True)
class Encoding:
    """How a set of mask files stands for classes.

    A single file cannot tell: 255 is foreground in a black and white set, and void in another.
    """

    foreground: Colour | None = None

    @classmethod
    def of(cls, paths: Collection[Path]) -> Encoding:
        """Black and white files, and palettes of two colours in all, are read by colour."""
        colours: set[Colour] = set()
        for path in paths:
            colours |= _colours(path)
            if len(colours) > 2:
                _check_palettes_agree(paths)
                return cls()
        lightest = max(colours, key=sum)
        is_binary = max(lightest) >= _VISIBLE and (len(colours) == 2 or min(lightest) == 255)
        return cls(lightest if is_binary else None)

    def read(self, path: Path) -> np.ndarray:
        with opened(path) as image:
            values = mask_values(image, path)
            if self.foreground is None:
                return values
            if image.mode == "P" and not _is_grey(palette := palette_of(image)):
                return (palette == self.foreground).all(1)[values].astype(np.int64)
            return (values >= (1 if image.mode == "1" else self.foreground[0])).astype(np.int64)


def _colours(path: Path) -> set[Colour]:
    """The colours of a black and white mask or of a palette; three or more for any other."""
    with opened(path) as image:
        if image.mode == "P" and not _is_grey(palette := palette_of(image)):
            return set(map(tuple, palette.tolist()))
        greys = set(np.unique(mask_values(image, path)).tolist())
        whites = (1,) if image.mode == "1" else _WHITES
        if image.mode != "P" and greys - {0, *whites}:
            greys = {0, 1, 2}
        return {(255, 255, 255) if grey in whites else (grey, grey, grey) for grey in greys}


def _check_palettes_agree(paths: Iterable[Path]) -> None:
    """Optimisers renumber each file's palette, after which its indices are no classes."""
    first_use: dict[Colour, tuple[int, Path]] = {}
    for path in paths:
        with opened(path) as image:
            if image.mode != "P" or _is_grey(palette := palette_of(image)):
                continue
            used = {
                index: tuple(palette[index].tolist())
                for index in np.unique(np.asarray(image)).tolist()
            }
        for index, colour in used.items():
            is_shared = (palette == colour).all(1).sum() > 1
            other_index, other = (
                (index, path) if is_shared else first_use.setdefault(colour, (index, path))
            )
            if other_index != index:
                raise ValueError(
                    f"The colour {colour} is index {index} in {path} and {other_index} in "
                    f"{other}. Save all masks with one palette, in which index is class."
                )


@dataclass(frozen=True)
class Labels:
    """From a file's values to classes: `void` is ignored, and so is what `classes` leaves out."""

    label_map: Mapping[int, int] | None = None
    void: int | None = None
    classes: Collection[int] | None = None

    def __call__(self, values: np.ndarray, name: object) -> np.ndarray:
        found, positions = np.unique(values, return_inverse=True)
        table = np.array([self._class_of(value, name) for value in found.tolist()])
        return table[positions].reshape(values.shape)

    def _class_of(self, value: int, name: object) -> int:
        void = USUAL_VOID if self.void is None else self.void
        if self.label_map is not None and value in self.label_map:
            value = self.label_map[value]
            void = USUAL_VOID
        elif self.label_map is not None and value != void:
            raise ValueError(
                f"The mask {name} holds the value {value}, which the label map lacks. "
                f"Map it to a class, or to {USUAL_VOID} to ignore it."
            )
        is_void = value == void or (self.classes is not None and value not in self.classes)
        return VOID if is_void else value
