"""Exported graphs give in onnxruntime what PyTorch gives."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import segmentation_models_pytorch as smp
import torch
from families import segformer, small_smp
from torch import nn
from torch.nn import functional as F
from toys import Toy, calibrated, group_norm, images, photo, sparse_scene, wrapped

from sitta_sdk import IoUEstimator, MaskRefiner, Preprocess, TTASegmenter
from sitta_sdk.export import graphs

HUB = Path(__file__).parents[1] / "hub"


class Awkward(nn.Module):
    """The operators whose gradients are the hardest to write."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 8, 3, stride=2, padding=1, padding_mode="reflect"),
            nn.BatchNorm2d(8),
            nn.PReLU(8),
            nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=4),
            nn.AvgPool2d(3, 2, 1, count_include_pad=False),
            nn.ConvTranspose2d(8, 8, 3, stride=2, padding=1, output_padding=1, groups=2),
            nn.BatchNorm2d(8),
            nn.MaxPool2d(3, 1, 1),
        )
        self.head = nn.Conv2d(8, 4, 1)
        nn.init.normal_(self.head.weight)

    def forward(self, image):
        features = self.body(image)
        context = F.interpolate(F.adaptive_avg_pool2d(features, 3), features.shape[2:])
        logits = self.head(features + context)
        return F.interpolate(logits, image.shape[2:], mode="bilinear", align_corners=True)


def run(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {name: np.asarray(value) for name, value in inputs.items()})
    return {
        each.name: torch.from_numpy(out)
        for each, out in zip(session.get_outputs(), outputs, strict=True)
    }


def operators(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from operators(attribute.g)


def assert_clean(path):
    onnx.checker.check_model(path, full_check=True)
    assert {node.domain for node in operators(onnx.load(path).graph)} == {""}
    assert not re.search(rb"site-packages|sitta_sdk|\w\.py\b", path.read_bytes())
    assert list(path.parent.iterdir()) == [path]


def assert_adapts_alike(segmenter, path, size=(32, 40)):
    segmenter.export_onnx(path, images(size=size))
    assert_clean(path)
    image = 0.6 * images(size=size, seed=3)
    found, expected = run(path, image=image), segmenter.with_options(precision="fp32").adapt(image)
    assert list(found) == ["logits", "status"] and found["status"] == 0
    error = (found["logits"] - expected.logits).abs().mean()
    assert error < 0.02 * (expected.source.logits - expected.logits).abs().mean()


@pytest.mark.parametrize(
    "name", ["refiner-universal", "diou-universal", "refiner-camvid", "diou-camvid"]
)
def test_heads_take_any_shape(name, tmp_path):
    head = (MaskRefiner if "refiner" in name else IoUEstimator).from_pretrained(HUB / name)
    head.export_onnx(path := tmp_path / "head.onnx")
    assert_clean(path)
    for batch, classes, size in ((2, 2, (33, 47)), (1, 40, (64, 300)), (1, 1, (8, 8))):
        logits = 3 * images(batch, head.classes or classes, size)
        given = logits.sigmoid() if logits.shape[1] == 1 else logits.softmax(1)
        ((output, found),) = run(path, probabilities=given).items()
        assert output == ("logits" if "refiner" in name else "iou")
        torch.testing.assert_close(found, head(given).detach(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("method", ["stats", "ent", "pl", "ref", "diou", "auto"])
def test_each_method_exports(method, tmp_path):
    assert_adapts_alike(TTASegmenter(Toy(), method), tmp_path / "model.onnx")


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (Awkward, {"method": "ent", "params": "all", "lr": 0.01}),
        (lambda: small_smp(smp.FPN), {"method": "ent", "lr": 0.01, "steps": 2}),
        (segformer, {"method": "ent", "lr": 0.01, "steps": 2}),
        (lambda: Toy(2, norm=group_norm), {"method": "auto", "task": "multilabel"}),
    ],
)
def test_other_layers_export(build, options, tmp_path):
    assert_adapts_alike(TTASegmenter(calibrated(build), **options), tmp_path / "a.onnx", (64, 64))


def test_each_exit_of_the_default_is_taken_in_the_graph(tmp_path):
    model, image = sparse_scene()
    segmenter = TTASegmenter(model, precision="fp32")
    segmenter.export_onnx(path := tmp_path / "a.onnx", image)
    for contrast, status in ((1 / 0.85, 1), (1, 0), (0.2, 0)):
        found, expected = run(path, image=contrast * image), segmenter(contrast * image)
        assert found["status"] == status
        torch.testing.assert_close(found["logits"], expected, atol=1e-2, rtol=0)


def test_steps_run_in_a_loop_under_the_guard(tmp_path):
    few, many = tmp_path / "few.onnx", tmp_path / "many.onnx"
    TTASegmenter(Toy(), "pl", steps=2, lr=30.0).export_onnx(few, images())
    TTASegmenter(Toy(), "pl", steps=20, lr=30.0).export_onnx(many, images())
    assert many.stat().st_size < few.stat().st_size + 1000
    found = run(many, image=images(seed=1))
    assert found["status"] == 2
    torch.testing.assert_close(found["logits"], Toy()(images(seed=1)).detach(), atol=1e-4, rtol=0)
    assert run(few, image=images() * torch.nan)["status"] == 2


def test_pixels_of_any_size_become_a_mask(tmp_path):
    segmenter = wrapped("stats", preprocess=Preprocess((32, 40), 0.5, 0.1), precision="fp32")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        segmenter.export_onnx(path := tmp_path / "a.onnx", photo(), include_preprocessing=True)
    assert_clean(path)
    for pixels in (photo(1, (90, 71)), photo(2, (20, 55)), photo(3)):
        mask = run(path, image=pixels)["mask"]
        assert (mask == segmenter.predict(pixels).mask[0]).float().mean() > 0.998
    with pytest.warns(UserWarning, match="proportions"):
        wrapped("none").export_onnx(path, photo(), include_preprocessing=True)


@pytest.mark.parametrize(
    ("segmenter", "message"),
    [
        (TTASegmenter(Toy(), "augco"), '"augco" draws random'),
        (TTASegmenter(Toy(), tile=16), "`tile`"),
        (TTASegmenter(Toy(), precision="bf16"), "bf16"),
        (TTASegmenter(Toy(finish=torch.digamma), "none"), "operator .*digamma"),
    ],
)
def test_what_cannot_be_exported_is_refused_by_name(segmenter, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        segmenter.export_onnx(tmp_path / "a.onnx", images())
    assert not list(tmp_path.iterdir())


def test_a_graph_that_differs_leaves_the_old_file(tmp_path, monkeypatch):
    class Wrong(onnxruntime.InferenceSession):
        def run(self, *args):
            logits, status = super().run(*args)
            return -logits, status

    monkeypatch.setattr(graphs.onnxruntime, "InferenceSession", Wrong)
    (path := tmp_path / "a.onnx").write_text("old")
    with pytest.raises(ValueError, match="differs from PyTorch"):
        TTASegmenter(Toy(), "none").export_onnx(path, images())
    assert path.read_text() == "old" and list(tmp_path.iterdir()) == [path]
