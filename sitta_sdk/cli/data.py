"""The options that name labelled data."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from sitta_sdk.cli.plumbing import listed
from sitta_sdk.files import read_json

_DATASET = (
    "KIND:ROOT in place of folders; KIND is voc, coco, cityscapes, acdc, gta5, camvid or archive."
)


@dataclass
class DataOptions:
    images: Annotated[Path | None, Option(help="A folder of images.")] = None
    masks: Annotated[Path | None, Option(help="The folder of their masks.")] = None
    mask_suffix: Annotated[str, Option(help="Take only masks whose names end so.")] = ""
    label_map: Annotated[
        str | None, Option(help='cityscapes, or a JSON file such as {"7": 0, "9": 255}.')
    ] = None
    valid: Annotated[Path | None, Option(help="A folder of masks of the regions to judge.")] = None
    dataset: Annotated[str | None, Option(help=_DATASET)] = None
    split: Annotated[str | None, Option(help="Of --dataset, such as train or val.")] = None
    void: Annotated[int | None, Option(help="The label to ignore; 255 by default.")] = None
    classes: Annotated[str | None, Option(help="Score only these, such as 0,1,4.")] = None
    limit: Annotated[int | None, Option(help="Take only the first so many images.", min=1)] = None

    def load(self, labels_needed: bool = True) -> Any:
        from torch.utils.data import Subset

        from sitta_sdk.evaluation import datasets
        from sitta_sdk.evaluation.datasets.pairing import image_files

        data: Any
        folder_options = (
            self.images or self.masks or self.mask_suffix or self.label_map or self.valid
        )
        if self.images and self.masks and not (self.dataset or self.split):
            data = datasets.ImageFolder(
                self.images,
                self.masks,
                mask_suffix=self.mask_suffix,
                label_map=self._label_map(),
                void=self.void,
                valid=self.valid,
            )
        elif self.images and not (labels_needed or self.masks or self.dataset):
            data = image_files(self.images)
        elif self.dataset and not folder_options:
            data = self._published(self.dataset)
        else:
            raise ValueError(
                "Name the data either with --images and --masks, or with --dataset and --split. "
                "--mask-suffix, --label-map and --valid belong to the first."
            )
        return Subset(data, range(min(self.limit, len(data)))) if self.limit else data

    def scoring(self) -> dict[str, Any]:
        # A folder has ignored its void already, and may since have mapped a class to that number.
        void = self.void if self.dataset else None
        return {"void": void, "classes": listed(self.classes, int, "--classes") or None}

    def _published(self, description: str) -> Any:
        from sitta_sdk.evaluation import datasets

        with_splits: dict[str, Any] = {"coco": datasets.Coco} | {
            name: getattr(datasets, name) for name in ("voc", "cityscapes", "acdc", "camvid")
        }
        kinds = with_splits | {"gta5": datasets.gta5, "archive": datasets.corrupted_archive}
        kind, _, root = description.partition(":")
        if kind not in kinds or not root:
            raise ValueError(f"--dataset is KIND:ROOT, with KIND one of: {', '.join(kinds)}.")
        if self.split and kind not in with_splits:
            raise ValueError(f"{kind} has no splits. Leave --split out.")
        return kinds[kind](Path(root).expanduser(), *([self.split] if self.split else []))

    def _label_map(self) -> dict[int, int] | str | None:
        if self.label_map in (None, "cityscapes"):
            return self.label_map
        stored = read_json(str(self.label_map))
        try:
            return {int(value): int(str(label)) for value, label in stored.items()}
        except (AttributeError, TypeError, ValueError):
            raise ValueError(
                f'{self.label_map} must map mask values to classes, as in {{"7": 0, "9": 255}}.'
            ) from None
