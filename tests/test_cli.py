import json
import socket

import pytest
import torch
import transformers
from families import segformer
from layouts import write
from PIL import Image
from toys import labelled, photo
from typer.testing import CliRunner

from sitta_sdk.adapters.zoo import load_model
from sitta_sdk.bundled import bundled_models
from sitta_sdk.cli import app

DATA = "--images images --masks masks"
STATED = "--mean 0.5 --std 0.1"
FACTORIES = """
from toys import Toy as bare, wrapped

def coded():
    return wrapped(preprocess=lambda image: wrapped().options.preprocess(image))
"""


def sitta(arguments):
    return CliRunner().invoke(app, arguments.split(), catch_exceptions=False)


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    for index, (image, mask) in enumerate(labelled(3)):
        write(tmp_path / f"images/{index}.png", image)
        write(tmp_path / f"masks/{index}.png", mask)
    (tmp_path / "mine.py").write_text(FACTORIES)


def test_the_demo_mends_the_bundled_photo_offline(tmp_path):
    output = sitta("demo").output
    before, after = (int(line.split()[2][:-1]) for line in output.splitlines() if "pixels" in line)
    assert after > before + 20
    assert Image.open(tmp_path / "sitta-demo.png").width == 1200
    assert (bundled_models()["segmenter-demo"] / "model.safetensors").stat().st_size < 10e6


def test_export_writes_a_model_or_a_head(tmp_path):
    assert "--example" in sitta(f"export mine.py:bare {STATED} --out a.onnx").output
    model = f"mine.py:bare {STATED} --method none --example images/0.png"
    assert ".onnx" in sitta(f"export {model} --out images/0.png").output
    assert sitta(f"export {model} --out a.onnx").exit_code == 0
    assert (tmp_path / "a.onnx").stat().st_size > 1000
    assert "as it is" in sitta("export diou-universal --method pl --out b.onnx").output
    assert "no folder" in sitta("export diou-universel --out b.onnx").output


def test_the_demo_takes_a_photo_and_does_not_overwrite_it(tmp_path):
    write(tmp_path / "mine.png", photo(size=(70, 50)))
    assert sitta("demo mine.png --out out/a.png --corruption fog").exit_code == 0
    assert (tmp_path / "out/a.png").exists()
    assert "overwrite" in sitta("demo mine.png --out mine.png").output


@pytest.mark.parametrize("model", [f"mine.py:bare {STATED}", "mine.py:wrapped", "toys:wrapped"])
def test_evaluate(tmp_path, model):
    result = sitta(f"evaluate {model} {DATA} --method ent --steps 2 --json out.json")
    report = json.loads((tmp_path / "out.json").read_text())
    assert "mIoU per image" in result.output
    assert (report["images"], report["passes"], report["source"]["miou"]) == (3, 6, 100)


@pytest.mark.parametrize(("model", "flags"), [("mine.py:bare", STATED), ("mine.py:coded", "")])
def test_tuned_settings_are_what_evaluate_then_uses(tmp_path, model, flags):
    shift = "--corruptions contrast --severities 3"
    sitta(f"tune {model} {flags} {DATA} {shift} --methods stats,ent --steps 2 --out tuned")
    sitta(f"evaluate {model} --settings tuned {DATA} {shift} --json out.json")
    best = json.loads((tmp_path / "tuned/trials.json").read_text())["trials"][0]
    report = json.loads((tmp_path / "out.json").read_text())
    assert report["adapted"]["miou_image"] == pytest.approx(best["score"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (f"evaluate mine.py:bare {DATA}", "never guessed"),
        (f"evaluate mine.py:absent {DATA}", "needs a function absent()"),
        (f"evaluate resnet {DATA}", "names no model"),
        (f"evaluate torchvision:unet {DATA}", "fcn_resnet50"),
        (f"evaluate smp:./typo {DATA}", "neither a folder"),
        (f"evaluate mine.py:wrapped {DATA} --method stats --lr 1", "does not use `lr`"),
        (f"evaluate mine.py:wrapped {DATA} --mean red", "--mean takes numbers"),
        (f"evaluate mine.py:wrapped {DATA} --device abacus", "--device cpu"),
        ("evaluate mine.py:wrapped --images images", "--masks"),
        ("evaluate mine.py:wrapped --dataset voc:images", "VOCdevkit"),
        ("demo missing.jpg", "missing.jpg"),
    ],
)
def test_faults_are_one_line_with_a_remedy(arguments, message):
    result = sitta(arguments)
    assert result.exit_code == 1 and message in result.output.splitlines()[-1]


def test_a_transformers_folder_brings_its_preprocessing_and_names(tmp_path):
    processor = transformers.SegformerImageProcessor(size={"height": 64, "width": 32})
    processor.save_pretrained(tmp_path / "model")
    segformer().save_pretrained(tmp_path / "model")
    loaded = load_model("transformers:model")
    expected = processor(photo(), return_tensors="pt").pixel_values[0]
    torch.testing.assert_close(loaded.preprocess(photo()), expected, atol=0.03, rtol=0)
    assert "LABEL_4" in sitta(f"evaluate transformers:model {DATA}").output


@pytest.mark.parametrize(
    ("method", "start", "data"),
    [
        ("ref", "refiner", "--images images"),
        ("diou", "diou", DATA),
        ("diou", "diou", f"{DATA} --kind estimator"),
    ],
)
def test_a_trained_head_can_be_evaluated(tmp_path, method, start, data):
    training = f"train mine.py:wrapped {data} --head {start}-universal --epochs 1"
    assert "Best validation loss" in sitta(f"{training} --out head").output
    assert len(list((tmp_path / "head").iterdir())) == 3
    assert "holds a model already" in sitta(f"{training} --out head").output
    assert sitta(f"evaluate mine.py:wrapped {DATA} --method {method} --head head").exit_code == 0


def test_a_folder_that_holds_no_head_is_named():
    result = sitta("train mine.py:wrapped --images images --head masks --out head")
    assert result.exit_code == 1 and "masks has no config.json" in result.output
