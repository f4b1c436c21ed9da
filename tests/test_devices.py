"""An accelerator gives what the CPU gives. Without one, all of these skip."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from families import FAMILIES, form
from layouts import write
from PIL import Image
from toys import Toy, images, labelled, photo, wrapped
from typer.testing import CliRunner

from sitta_sdk import (
    IoUEstimator,
    MaskRefiner,
    TTASegmenter,
    draw,
    evaluate,
    train_iou_estimator,
    train_refiner,
    tune,
)
from sitta_sdk.adapters.containers import tensors_in
from sitta_sdk.cli import app
from sitta_sdk.methods import METHODS

DEVICE = torch.accelerator.current_accelerator(check_available=True)
pytestmark = pytest.mark.skipif(DEVICE is None, reason="needs an accelerator")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def assert_as_on_the_cpu(model, batch, method, atol=2e-3, **options):
    expected = TTASegmenter(model, method, precision="fp32", **options).adapt(batch)
    moved = TTASegmenter(copy.deepcopy(model), method, precision="fp32", **options).to(DEVICE)
    found = moved.adapt(batch.to(DEVICE))
    assert found.mask.device.type == found.source_mask.device.type == DEVICE.type
    assert [each.status for each in found.reports] == [each.status for each in expected.reports]
    assert (found.probabilities.cpu() - expected.probabilities).abs().mean() < atol


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("classes", [1, 4])
def test_each_method_agrees_with_the_cpu(method, classes):
    assert_as_on_the_cpu(Toy(classes), images(2), method)


@pytest.mark.parametrize("method", ["auto", "pl"])
def test_tiles_agree_with_the_cpu(method):
    assert_as_on_the_cpu(Toy(), images(size=(150, 101)), method, tile=64)


@pytest.mark.parametrize("method", ["auto", "pl", "augco", "ref"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_keeps_its_output_in_the_default_precision(family, method):
    model, batch = FAMILIES[family].build().to(DEVICE), FAMILIES[family].images(1).to(DEVICE)
    found = TTASegmenter(model, method, guard=False)(batch)
    assert form(found) == form(model(batch))
    assert all(each.device.type == DEVICE.type for _, each in tensors_in(found))
    assert FAMILIES[family].scores(found).isfinite().all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_models_and_autocast_give_about_the_fp32_mask(method, dtype):
    model, image = Toy().to(DEVICE), images().to(DEVICE)
    expected = TTASegmenter(model, method, precision="fp32")(image).argmax(1)
    with torch.autocast(DEVICE.type, dtype), torch.inference_mode():
        lowered = TTASegmenter(model, method)(image)
    halved = TTASegmenter(model.to(dtype), method)(image.to(dtype))
    for found in (lowered, halved):
        assert found.dtype == dtype and (found.argmax(1) == expected).float().mean() > 0.9


@pytest.mark.parametrize("method", METHODS)
def test_a_spoilt_image_falls_back_alone_and_nothing_is_left_behind(method):
    segmenter, batch = TTASegmenter(Toy().to(DEVICE), method), images(2).to(DEVICE)
    batch[0, 0, 0, 0] = torch.nan
    segmenter.adapt(batch)
    backend = torch.get_device_module(DEVICE)
    held, state = torch.accelerator.memory_allocated(), backend.get_rng_state()
    assert [each.fault for each in segmenter.adapt(batch).reports] == ["input", None]
    assert torch.accelerator.memory_allocated() == held
    assert torch.equal(backend.get_rng_state(), state)


@needs_cuda
@pytest.mark.parametrize("method", ["ent", "pl", "augco", "adv", "ref", "diou"])
@pytest.mark.parametrize("lr", [None, 1e-3])
def test_a_further_step_never_waits_for_the_gpu(method, lr):
    def waits(steps):
        segmenter = TTASegmenter(Toy().cuda(), method, steps=steps, lr=lr, guard=False)
        image = images().cuda()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                segmenter(image)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return [
            f"{Path(each.filename).name}:{each.lineno}"
            for each in caught
            if "called a synchronizing" in str(each.message)
        ]

    assert (few := waits(2)) and waits(4) == few


@pytest.mark.parametrize(("method", "lr"), [("auto", None), ("pl", None), ("ent", 0.05)])
def test_compiled_results_outlive_later_calls_from_any_thread(method, lr):
    eager = TTASegmenter(Toy().to(DEVICE), method, lr=lr, precision="fp32")
    compiled, batch = eager.with_options(compile=True), images(6).to(DEVICE)
    batch[4, 0, 0, 0] = torch.nan
    found = [compiled.adapt(each) for each in batch[:3].split(1)]
    with ThreadPoolExecutor(2) as pool:
        found += pool.map(compiled.adapt, batch[3:].split(1))
    for result, image in zip(found, batch.split(1), strict=True):
        expected = eager.adapt(image)
        assert result.reports[0].status == expected.reports[0].status
        torch.testing.assert_close(
            result.logits, expected.logits, atol=0.05, rtol=0, equal_nan=True
        )


def test_photos_are_predicted_drawn_evaluated_and_tuned(tmp_path):
    segmenter = wrapped("stats", precision="fp32").to(DEVICE)
    draw(segmenter.predict(photo()), photo(), tmp_path / "drawn.png", label=labelled()[0][1])
    assert Image.open(tmp_path / "drawn.png").width > photo().shape[1]
    expected = evaluate(wrapped("stats", precision="fp32"), labelled()).adapted.miou
    assert evaluate(segmenter, labelled()).adapted.miou == pytest.approx(expected, abs=0.1)
    candidates = [{"method": "pl", "lr": 0.01, "steps": 2}]
    assert tune(segmenter, labelled(), candidates=candidates, corruptions=()).trials


@pytest.mark.parametrize(
    ("train", "kind"), [(train_refiner, MaskRefiner), (train_iou_estimator, IoUEstimator)]
)
@pytest.mark.parametrize("classes", [None, 4])
def test_heads_train_there_and_open_on_the_cpu(tmp_path, train, kind, classes):
    photos = [photo(seed, (64, 64)) for seed in range(4)]
    options = {"head": kind(classes), "epochs": 8, "attack_steps": 2, "corruptions": 1}
    head = train(wrapped().to(DEVICE), photos, **options)
    assert head.history[-1]["training"] < head.history[0]["training"]
    head.save_pretrained(tmp_path)
    given = Toy()(images(size=(64, 64))).softmax(1)
    torch.testing.assert_close(
        kind.from_pretrained(tmp_path)(given), head(given.to(DEVICE)).cpu(), atol=1e-2, rtol=0
    )


def test_export_leaves_the_model_where_it_is(tmp_path):
    segmenter, image = TTASegmenter(Toy().to(DEVICE), "ent", precision="fp32"), images()
    segmenter.export_onnx(tmp_path / "ent.onnx", image.to(DEVICE))
    found = onnxruntime.InferenceSession(tmp_path / "ent.onnx").run(None, {"image": image.numpy()})
    np.testing.assert_allclose(found[0], segmenter(image.to(DEVICE)).cpu(), atol=1e-2)


def test_the_command_line_predicts_there(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("from toys import wrapped as model")
    write(Path("in/a.png"), photo())
    command = ["predict", "mine.py:model", "in", "--out", "out", "--device", DEVICE.type]
    assert CliRunner().invoke(app, command, catch_exceptions=False).exit_code == 0
    expected = wrapped(precision="fp32").predict(photo()).mask[0].numpy()
    assert (np.array(Image.open("out/masks/a.png.png")) == expected).mean() > 0.95
