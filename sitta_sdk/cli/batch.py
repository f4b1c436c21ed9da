"""Predicting many files: which there are, which are done, and the report."""

from __future__ import annotations

import glob
import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from tqdm.auto import tqdm

from sitta_sdk.cli import mask_files
from sitta_sdk.evaluation.datasets.pairing import image_files, is_image_file
from sitta_sdk.evaluation.shards import Shard
from sitta_sdk.fingerprint import described_settings, weights_digest
from sitta_sdk.images import read_pixels
from sitta_sdk.prefetch import prefetched
from sitta_sdk.segmenter import TTASegmenter

FORMAT_VERSION = 1


def find_inputs(arguments: Sequence[str], out: Path) -> dict[Path, Path]:
    """Each file, with its name below the folder that holds all the arguments."""
    files: list[Path] = []
    roots = []
    written = [(out / kind).resolve() for kind in mask_files.KINDS]
    for argument in arguments:
        root, found = _expanded(Path(os.path.abspath(Path(argument).expanduser())))  # noqa: PTH100
        # An earlier run's masks are no inputs, unless they are asked for by name.
        skipped = [each for each in written if not root.resolve().is_relative_to(each)]
        found = [path for path in found if not any(map(path.resolve().is_relative_to, skipped))]
        if not found:
            raise FileNotFoundError(f"There is no image at {argument}. Check the path.")
        roots.append(root)
        files += found
    return {path: path.relative_to(os.path.commonpath(roots)) for path in files}


def _expanded(path: Path) -> tuple[Path, list[Path]]:
    if path.is_dir():
        return path, image_files(path)
    # A missing file is reported like an unreadable one, and the rest go on.
    if path.exists() or not glob.has_magic(str(path)):
        return path.parent, [path]
    root = next(each for each in path.parents if each.is_dir())
    matches = sorted(root.glob(str(path.relative_to(root))))
    files = [
        each for match in matches for each in (image_files(match) if match.is_dir() else [match])
    ]
    return root, list(filter(is_image_file, files))


@dataclass
class _Item:
    """An input with its pixels, or the reason why there are none; neither if it is done."""

    path: Path
    tag: dict[str, Any]
    pixels: np.ndarray | None = None
    error: str | None = None


class Batch:
    """A mask carries a tag of what it was made from, so it alone shows whether it is current."""

    def __init__(
        self,
        segmenter: TTASegmenter,
        files: dict[Path, Path],
        out: Path,
        extras: Sequence[str],
        max_pixels: int,
    ) -> None:
        self._segmenter, self._files, self._out = segmenter, files, out
        self._extras, self._max_pixels = list(extras), max_pixels
        self._inputs = {path.resolve() for path in files}
        self._shard = Shard.of_this_process()
        run = json.dumps([weights_digest(segmenter.wrapped), described_settings(segmenter)])
        self._run = _digest(run.encode())
        own = f"-{self._shard.rank}" if self._shard.count > 1 else ""
        self.report = out / f"report{own}.jsonl"
        if self.report.resolve() in self._inputs:
            raise ValueError(f"The report {self.report} is among the inputs. Leave it out.")

    def run(self, on_error: Callable[[str], None]) -> Counter[str]:
        # Pillow's own limit only warns, and would override a higher one.
        Image.MAX_IMAGE_PIXELS, pillows_limit = None, Image.MAX_IMAGE_PIXELS
        self._out.mkdir(parents=True, exist_ok=True)
        own, counts = list(self._files)[self._shard.rank :: self._shard.count], Counter[str]()
        try:
            items = prefetched(map(self._read, own))
            for item in tqdm(
                items, total=len(own), unit="image", disable=self._shard.rank > 0 or None
            ):
                status = "skipped" if item.pixels is None else self._predict(item, item.pixels)
                if item.error:
                    status = "failed"
                    self._log(item, {"status": status, "reason": item.error})
                    on_error(f"{item.path}: {item.error}")
                counts[status] += 1
        finally:
            Image.MAX_IMAGE_PIXELS = pillows_limit
        return counts

    def _read(self, path: Path) -> _Item:
        item = _Item(path, {"run": self._run, "origin": _digest(os.fsencode(path.resolve()))})
        try:
            with Image.open(path) as image:
                if image.width * image.height > self._max_pixels:
                    raise ValueError(
                        f"its {image.width}×{image.height} pixels exceed the limit of "
                        f"{self._max_pixels}. Shrink it, or raise --max-pixels and use --tile."
                    )
                item.tag["content"] = _digest(path.read_bytes())
                if not self._is_done(item):
                    item.pixels = read_pixels(image)
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            item.error = str(error)
        return item

    def _is_done(self, item: _Item) -> bool:
        stored = mask_files.tag_of(self._out, self._files[item.path])
        if stored and all(stored[key] != item.tag[key] for key in ("origin", "content")):
            raise ValueError(
                f"{self._out} holds the mask of another image named {self._files[item.path]}. "
                "Choose another --out, or delete that mask."
            )
        return (
            all(stored.get(key) == item.tag[key] for key in ("run", "content"))
            and {Path(name).parts[0] for name in stored["outputs"]} >= set(self._extras)
            and all((self._out / name).exists() for name in stored["outputs"])
        )

    def _predict(self, item: _Item, pixels: np.ndarray) -> str:
        try:
            result = self._segmenter.predict(pixels, keep_source=False)
        except torch.OutOfMemoryError as error:
            item.error = str(error)
            return "failed"
        writers = mask_files.writers(result, pixels, self._files[item.path], self._extras)
        if clashes := [name for name in writers if (self._out / name).resolve() in self._inputs]:
            item.error = f"{self._out / clashes[0]} is an input. Choose another --out."
            return "failed"
        (report,), outputs = result.reports, [name.as_posix() for name in writers]
        facts = {key: vars(report)[key] for key in ("status", "reason", "passes", "seconds")}
        # Before the mask, so that a kill leaves no finished image without its line.
        self._log(item, facts | {"outputs": outputs})
        mask_files.write(self._out, writers, item.tag | {"outputs": outputs})
        return report.status

    def _log(self, item: _Item, facts: dict[str, Any]) -> None:
        line = {"format_version": FORMAT_VERSION, "input": str(item.path)} | facts
        with self.report.open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
