"""Reading outputs, refusing bad input, photos, and the wrapper as a module."""

import copy
import json
import pickle
import subprocess
import sys
import threading
from collections import namedtuple

import numpy as np
import pytest
import torch
from families import small_smp
from PIL import Image
from segmentation_models_pytorch import FPN
from torch import nn
from torchvision.ops import FrozenBatchNorm2d
from torchvision.transforms import v2
from toys import Toy, calibrated, images, photo, wrapped

from sitta_sdk import Preprocess, TTASegmenter

Pair = namedtuple("Pair", "coarse fine")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "tent"}, "Unknown method 'tent'.*pl"),
        ({"method": "pl", "loss": "dice"}, "Unknown loss.*iou, ce"),
        ({"precision": "int8"}, "Unknown precision"),
        ({"method": "pl", "steps": -1}, "steps=-1"),
        ({"method": "pl", "steps": 2.5}, "whole number"),
        ({"method": "pl", "lr": float("nan")}, "lr=nan"),
        ({"method": "ent", "loss": "ce"}, "does not use `loss`"),
        ({"method": "stats", "steps": 3}, "does not use `steps`"),
        ({"method": "pl", "head": "refiner"}, "does not use `head`"),
        ({"method": "adv", "preset": "paper-coco"}, "publishes no settings"),
        ({"method": "pl", "params": ["head", "neck.*"]}, "'neck.\\*' selects no.*body, head"),
        ({"method": "pl", "params": []}, "patterns"),
        ({"threshold": 1.5}, "between 0 and 1"),
        ({"task": "multiclass", "threshold": 0.3}, "multilabel"),
        ({"max_passes": 0}, "from 1 up"),
    ],
)
def test_bad_options_are_refused_when_wrapping(options, message):
    with pytest.raises(ValueError, match=message):
        TTASegmenter(Toy(), **options)


def test_norm_is_refused_where_the_model_has_none():
    model = Toy(norm=nn.Identity)
    with pytest.raises(ValueError, match='params="all"'):
        TTASegmenter(model, "pl", params="norm")
    assert TTASegmenter(model, "pl").adapt(images()).reports[0].settings["params"] == "all"


@pytest.mark.parametrize(
    ("bad", "message"),
    [(images()[0], r"image\[None\]"), (images()[:0], "empty"), (photo(), "predict")],
)
def test_bad_input_is_refused_and_the_next_call_works(bad, message):
    segmenter = TTASegmenter(Toy(), "pl")
    before = segmenter(images())
    with pytest.raises((ValueError, TypeError), match=message):
        segmenter(bad)
    assert torch.equal(segmenter(images()), before)


@pytest.mark.parametrize(
    ("finish", "options", "message"),
    [
        (lambda z: (z, -z), {}, "ambiguous.*select="),
        (lambda z: {"a": z, "b": z[:, :2]}, {}, "ambiguous.*'a'.*'b'"),
        (lambda z: z.mean((2, 3)), {}, "not a segmentation"),
        (lambda z: {"label": z.mean((2, 3))}, {}, "not a segmentation"),
        (lambda z: z.argmax(1), {}, "before its argmax"),
        (lambda z: z[:, 0], {}, "no class axis"),
        (lambda z: z.movedim(1, -1), {}, "classes last"),
        (lambda z: {"a": z}, {"select": "out"}, "select='out' is not in"),
        (lambda z: z.detach(), {}, "No gradient reaches"),
        (None, {"output": "probabilities"}, "run from"),
        (None, {"threshold": 0.3}, 'task="multilabel"'),
        (lambda z: z[:, :1], {"task": "multiclass"}, "one channel"),
    ],
)
def test_unreadable_outputs_are_refused(finish, options, message):
    with pytest.raises(ValueError, match=message):
        TTASegmenter(Toy(finish=finish), "pl", **options)(images())


@pytest.mark.parametrize("select", [1, -1, "fine", lambda output: output.fine])
def test_select_names_the_scores(select):
    model = Toy(finish=lambda z: Pair(-z, z))
    output = TTASegmenter(model, "pl", select=select, precision="fp32")(images(2))
    assert isinstance(output, Pair)
    assert torch.equal(output.fine, TTASegmenter(Toy(), "pl", precision="fp32")(images(2)))
    torch.testing.assert_close(output.coarse, -Toy()(images(2)))


@pytest.mark.parametrize("method", ["pl", "stats", "auto"])
def test_scores_computed_by_select_come_from_the_last_pass(method):
    model = Toy(1, finish=lambda z: z[:, 0])
    segmenter = TTASegmenter(model, method, select=lambda scores: scores[:, None])
    output, result = segmenter(images()), segmenter.adapt(images())
    assert result.reports[0].status == "adapted" and output.dtype == torch.float32
    assert torch.equal(output, result.logits[:, 0])


def test_probabilities_adapt_as_their_logits_do():
    options = {"method": "pl", "lr": 0.1, "precision": "fp32"}
    for classes, activation in ((4, nn.Softmax(1)), (1, nn.Sigmoid())):
        result = TTASegmenter(Toy(classes, finish=activation), **options).adapt(images())
        expected = TTASegmenter(Toy(classes), **options).adapt(images())
        assert result.reports[0].settings["output"] == "probabilities"
        torch.testing.assert_close(result.probabilities, expected.probabilities, atol=1e-3, rtol=0)


@pytest.mark.parametrize("classes", [1, 3])
def test_logits_between_0_and_1_are_still_logits(classes):
    model = Toy(classes, finish=lambda z: 0.5 + z / 1000)
    settings = TTASegmenter(model, "none").adapt(images()).reports[0].settings
    assert settings["output"] == "logits"
    assert settings["task"] == ("multilabel" if classes == 1 else "multiclass")


def test_the_threshold_decides_masks_and_pseudo_labels():
    low, high = (
        TTASegmenter(Toy(3), "pl", task="multilabel", threshold=value).adapt(images())
        for value in (0.2, 0.8)
    )
    assert low.mask.dtype == torch.bool and low.mask.shape == (1, 3, 32, 40)
    assert torch.equal(low.mask, low.probabilities > 0.2)
    assert torch.equal(high.source_mask, Toy(3)(images()).sigmoid() > 0.8)
    assert low.probabilities.mean() > high.probabilities.mean()


def test_a_nan_image_does_not_decide_the_task_of_its_batch():
    batch = images(2)
    batch[1] = torch.nan
    result = TTASegmenter(Toy(3, finish=torch.sigmoid), "pl", threshold=0.3).adapt(batch)
    assert result.mask.shape == (2, 3, 32, 40)


def test_frozen_batch_norm_counts_as_norm():
    frozen = TTASegmenter(Toy(norm=FrozenBatchNorm2d), "pl", precision="fp32")
    plain = TTASegmenter(Toy(), "pl", precision="fp32")
    torch.testing.assert_close(frozen(images()), plain(images()), atol=1e-3, rtol=0)


class NeedsDefaultLayout(Toy):
    def forward(self, image):
        features = self.body(image)
        return self.head(features.view(1, -1).view(features.shape))


class NeedsFp32(Toy):
    def forward(self, image):
        with torch.autocast("cpu", enabled=False):
            return super().forward(image.float())


class Hooked(Toy):
    def __init__(self):
        super().__init__()
        self.features, self.lock = {}, threading.Lock()
        self.body.register_forward_hook(lambda _, __, output: self.features.update(body=output))

    def forward(self, image):
        self.body(image)
        return self.head(self.features["body"])


def patched():
    model = Toy()
    original = model.forward
    model.forward = lambda image: original(image)
    return model


@pytest.mark.parametrize("build", [NeedsDefaultLayout, NeedsFp32, Hooked, patched])
def test_unusual_models_adapt_like_the_plain_one(build):
    model = build()
    result = TTASegmenter(model, "pl").adapt(images())
    expected = TTASegmenter(Toy(), "pl", precision="fp32").adapt(images())
    assert result.reports[0].status == "adapted" and not getattr(model, "features", None)
    assert (result.probabilities - expected.probabilities).abs().mean() < 0.005


def test_views_are_fitted_to_a_model_of_one_size():
    class OneSize(Toy):
        def forward(self, image):
            if image.shape[2:] != (32, 40):
                raise ValueError("not as I was trained")
            return super().forward(image)

    assert "5 predictions" in TTASegmenter(OneSize()).adapt(images()).reports[0].reason


def test_an_error_in_mid_step_is_passed_on_and_the_next_call_works():
    model, calls = Toy(), []

    def fail_the_third(*_):
        calls.append(1)
        if len(calls) == 3:
            raise RuntimeError("out of luck")

    model.head.register_forward_hook(fail_the_third)
    segmenter = TTASegmenter(model, "pl")
    with pytest.raises(RuntimeError, match="out of luck"):
        segmenter(images())
    assert torch.equal(segmenter(images()), TTASegmenter(Toy(), "pl")(images()))


def test_faint_detail_on_a_large_offset_is_not_rounded_to_bf16():
    (report,) = TTASegmenter(Toy(), "stats").adapt(images() + 3000).reports
    assert report.settings["precision"] == "fp32"


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_lower_precision_stays_close(precision):
    low, exact = (
        TTASegmenter(Toy(), "pl", precision=p).adapt(images()) for p in (precision, "fp32")
    )
    assert low.reports[0].settings["precision"] == precision
    assert 0 < (low.probabilities - exact.probabilities).abs().mean() < 0.005


def test_the_wrapper_is_a_module_with_the_models_keys():
    model = Toy()
    segmenter = TTASegmenter(model, "pl")
    assert list(segmenter.state_dict()) == list(model.state_dict())
    assert segmenter.head is model.head
    for twin in (copy.deepcopy(segmenter), pickle.loads(pickle.dumps(segmenter))):
        assert twin.wrapped is not model and torch.equal(twin(images()), segmenter(images()))

    doubled = {name: 2 * tensor for name, tensor in model.state_dict().items()}
    segmenter.load_state_dict(doubled)
    assert torch.equal(model.head.weight, doubled["head.weight"])
    nn.Sequential(segmenter).load_state_dict(nn.Sequential(Toy()).state_dict())
    assert torch.equal(model.head.weight, Toy().head.weight)
    assert segmenter.double() is segmenter and model.head.weight.dtype == torch.float64


def test_predict_takes_a_path_an_image_or_an_array(tmp_path):
    segmenter = wrapped(preprocess=Preprocess(size=(16, 24), mean=0.5, std=0.1))
    pixels = photo(size=(37, 51))
    expected = segmenter.predict(pixels)
    assert expected.mask.shape == expected.source_mask.shape == (1, 37, 51)
    image = Image.fromarray(pixels)
    image.convert("RGBA").save(tmp_path / "a.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    tensor = torch.from_numpy(pixels).permute(2, 0, 1)
    for same in (image, tensor, tmp_path / "a.png", str(tmp_path / "turned.png")):
        assert torch.equal(segmenter.predict(same).logits, expected.logits)


def test_16_bit_grey_reads_like_8_bit(tmp_path):
    grey = photo()[..., 0]
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    assert torch.equal(
        wrapped().predict(tmp_path / "deep.png").logits, wrapped().predict(grey).logits
    )


def test_predict_pads_for_a_model_that_needs_a_multiple():
    model, pixels = calibrated(lambda: small_smp(FPN)), photo(size=(50, 70))
    segmenter = wrapped("auto", model)
    padded = np.pad(pixels, ((0, 14), (0, 26), (0, 0)), "edge")
    result = segmenter.predict(pixels)
    assert result.reports[0].status == "adapted"
    assert torch.equal(result.source_mask, segmenter.predict(padded).source_mask[:, :50, :70])


def test_preprocess_scales_orders_and_normalises():
    pixels = np.array([[[10, 20, 30]]], np.uint8)
    caffe = Preprocess(mean=(1, 2, 3), std=2, scale=1, channel_order="bgr")
    assert caffe(pixels).flatten().tolist() == [14.5, 9, 3.5]
    assert Preprocess(channel_order="grey", scale=1)(pixels).item() == pytest.approx(18.15)
    assert Preprocess(size=16)(photo()).shape == (3, 16, 20)


def test_a_callable_preprocess_gets_a_pil_image():
    transform = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    result = wrapped("none", preprocess=transform).predict(photo())
    expected = wrapped("none", preprocess=Preprocess()).predict(photo())
    torch.testing.assert_close(result.logits, expected.logits)


def test_predict_never_guesses():
    with pytest.raises(ValueError, match="preprocess="):
        TTASegmenter(Toy()).predict(photo())
    with pytest.raises(ValueError, match="uint8"):
        wrapped().predict(photo() / 255)


def test_settings_round_trip(tmp_path):
    segmenter = wrapped("augco", lr=np.float64(0.01), params=["head", "*.bias"], seed=3)
    segmenter.save_settings(tmp_path)
    loaded = TTASegmenter.from_settings(segmenter.wrapped, tmp_path)
    assert loaded.options == segmenter.options
    assert torch.equal(loaded.predict(photo()).logits, segmenter.predict(photo()).logits)


def test_settings_of_format_1_open(tmp_path):
    stored = {"method": "pl", "steps": 2, "preprocess": {"size": [8, 8], "mean": [0.5]}}
    content = json.dumps({"format_version": 1, "options": stored})
    (tmp_path / "settings.json").write_text(content, encoding="utf-8-sig")
    options = TTASegmenter.from_settings(Toy(), tmp_path).options
    assert (options.steps, options.preprocess) == (2, Preprocess((8, 8), 0.5))


def test_settings_that_cannot_be_saved_or_read_are_refused(tmp_path):
    with pytest.raises(ValueError, match="`select` is Python code"):
        wrapped(select=lambda output: output).save_settings(tmp_path / "code")
    with pytest.raises(FileNotFoundError, match="save_settings"):
        TTASegmenter.from_settings(Toy(), tmp_path / "code")
    (tmp_path / "settings.json").write_text('{"format_version": 99}')
    with pytest.raises(ValueError, match="Upgrade"):
        TTASegmenter.from_settings(Toy(), tmp_path)


def test_importing_loads_little_beside_torch():
    script = (
        "import sys, sitta_sdk.cli; assert 'torch' not in sys.modules;"
        "from sitta_sdk import TTASegmenter;"
        "assert not {'torchvision', 'matplotlib', 'huggingface_hub', 'onnx'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
