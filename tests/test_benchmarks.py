"""The reproduction runs on small trees with untrained models, and the docs are current."""

import json

import deeplab_v2
import docs_tables
import layouts
import pytest
import reproduce
import torch
from torchvision.models.resnet import Bottleneck, ResNet

TRY_OUT = "--untrained --shrink 12 --most 3 --steps 2 --rates 1 --methods ent ref"


def test_deeplab_v2_has_the_published_keys_and_geometry():
    with torch.device("meta"):
        model = deeplab_v2.DeepLabV2()
        features = torch.nn.Sequential(*list(model)[:-1])(torch.empty(1, 3, 720, 1280))
    assert features.shape == (1, 2048, 91, 161)
    shapes = {key: tuple(value.shape) for key, value in model.state_dict().items()}
    assert shapes["layer5.conv2d_list.3.weight"] == (19, 2048, 3, 3)
    assert {"conv1.weight", "bn1.bias", "layer3.22.bn3.running_var"} <= shapes.keys()
    assert {block.conv2.dilation for block in model.layer3} == {(2, 2)}


def test_what_is_missing_is_named_with_its_source(tmp_path):
    with pytest.raises(SystemExit, match=r"(?s)--cityscapes.*https.*--acdc.*naver/oasis") as stop:
        reproduce.main(["gta5", "--gta5", str(tmp_path)])
    assert "--gta5" not in str(stop.value)


def test_the_gta5_path_prints_published_values_and_draws_every_figure(
    tmp_path, capsys, monkeypatch
):
    # The depth of the network does not matter here, and costs a minute.
    monkeypatch.setattr(deeplab_v2, "resnet101", shallow_resnet)
    kinds = ("gta5", "cityscapes", "acdc", "archive")
    paths = " ".join(f"--{kind} {getattr(layouts, kind)(tmp_path / kind)}" for kind in kinds)
    reproduce.main(f"gta5 {paths} {TRY_OUT} --refiner refiner-universal --out {tmp_path}".split())
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("Table 1", "(38.69)", "Table 2: acdc-snow", "(35.60)"))
    assert len(list(tmp_path.glob("gta5/figure-*.png"))) == 9
    assert json.loads((tmp_path / "gta5/results.json").read_text())["images"] == 3


def shallow_resnet(**options):
    return ResNet(Bottleneck, [1, 1, 1, 1], width_per_group=4, **options)


def test_the_tables_in_the_docs_are_those_of_the_results():
    for path in docs_tables.pages():
        text = path.read_text(encoding="utf-8")
        assert docs_tables.filled(text) == text, "run: python benchmarks/docs_tables.py"
