"""`sitta predict`, and drawing a result."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from layouts import write
from PIL import Image
from toys import Toy, photo, wrapped
from typer.testing import CliRunner

from sitta_sdk import draw
from sitta_sdk.cli import app

FACTORIES = """
from toys import Toy, wrapped

def model():
    return wrapped("stats")

def many():
    return wrapped("stats", Toy(300))
"""


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(FACTORIES)
    write(Path("in/a.png"), photo(0))
    write(Path("in/deep/b.png"), photo(1))


def predict(arguments, factory="model", out="out"):
    command = ["predict", f"mine.py:{factory}", *shlex.split(arguments), "--out", out]
    return CliRunner().invoke(app, command, catch_exceptions=False)


def report(name="out/report.jsonl"):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def mask(name):
    return np.array(Image.open(f"out/masks/{name}.png"))


def expected(pixels, model=None, **options):
    return wrapped("stats", model, **options).predict(pixels).mask[0].numpy()


def test_it_writes_masks_overlays_probabilities_and_a_report():
    assert predict("in --overlays --probabilities").exit_code == 0
    assert Image.open("out/masks/a.png.png").mode == "P"
    assert np.array_equal(mask("deep/b.png"), expected(photo(1)))
    assert Image.open("out/overlays/a.png.jpg").size == (40, 32)
    assert np.load("out/probabilities/a.png.npy").shape == (4, 32, 40)
    assert [(Path(line["input"]).name, line["status"]) for line in report()] == [
        ("a.png", "adapted"),
        ("b.png", "adapted"),
    ]


def test_files_as_users_save_them_give_the_clean_result():
    image, grey, exif = Image.fromarray(photo()), photo()[..., 0], Image.Exif()
    exif[0x0112] = 6
    image.rotate(90, expand=True).save("in/turned.JPG", exif=exif)
    image.convert("RGBA").save("in/with [alpha] 猫.PNG")
    image.convert("CMYK").save("in/a.tif")
    image.quantize().save("in/palette.png")
    for name, pixels in {
        "grey.png": grey,
        "16.png": grey * np.uint16(257),
        "16.tiff": grey * np.uint16(257),
    }.items():
        Image.fromarray(pixels).save(f"in/{name}")
    assert predict("in").exit_code == 0
    decoded = {
        "turned.JPG": np.rot90(np.array(Image.open("in/turned.JPG")), -1).copy(),
        "palette.png": image.quantize().convert("RGB"),
        **dict.fromkeys(["with [alpha] 猫.PNG", "a.tif", "a.png"], image),
        **dict.fromkeys(["grey.png", "16.png", "16.tiff"], grey),
    }
    for name, pixels in decoded.items():
        assert np.array_equal(mask(name), expected(pixels)), name
    assert "1 skipped" in predict("'in/with [alpha] 猫.PNG'").output


def test_bad_files_are_reported_and_the_rest_go_on():
    Path("in/cut.png").write_bytes(Path("in/a.png").read_bytes()[:200])
    Path("in/empty.jpg").touch()
    Image.new("1", (5000, 5000)).save("in/huge.png")
    result = predict("in in/missing.png --max-pixels 1000000")
    assert result.exit_code == 1 and "2 adapted, 4 failed" in result.output
    assert "5000×5000" in result.output and Path("out/masks/deep/b.png.png").exists()
    assert sum(line["status"] == "failed" for line in report()) == 4
    assert "no image at" in predict("'in/*.gif'").output


def test_a_rerun_does_only_what_has_changed():
    predict("'in/**/*.png'")
    assert "2 skipped" in predict("in").output
    write(Path("in/a.png"), photo(5))
    assert "1 adapted, 1 skipped" in predict("in").output
    assert "2 adapted" in predict("in --overlays").output
    assert "2 unchanged" in predict("in --method none").output
    assert "2 adapted" in predict("in --overlays").output
    assert "2 adapted" in predict("in", "many").output
    assert np.array_equal(mask("a.png"), expected(photo(5), Toy(300)))


def test_nothing_of_the_users_is_overwritten():
    predict("in", out="in")
    assert "2 skipped" in predict("in", out="in").output
    write(Path("other/a.png"), photo(7))
    predict("in")
    assert "another image" in predict("other").output
    assert np.array_equal(mask("a.png"), expected(photo(0)))
    write(Path("fresh/masks/c.png"), photo(2))
    write(precious := Path("fresh/masks/c.png.png"), photo(3))
    assert "is an input" in predict("fresh/masks", out="fresh").output
    assert np.array_equal(Image.open(precious), photo(3))


def test_each_label_gets_a_mask():
    predict("in/a.png --task multilabel --overlays")
    found = np.stack([mask(f"a.png/{label}") for label in range(4)])
    assert np.array_equal(found, expected(photo(), task="multilabel"))
    assert "1 skipped" in predict("in/a.png --task multilabel").output


def test_processes_share_the_files(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, name in enumerate(["a.png", "b.png"]):
        monkeypatch.setenv("RANK", str(rank))
        predict("in")
        assert [Path(line["input"]).name for line in report(f"out/report-{rank}.jsonl")] == [name]


@pytest.mark.parametrize("classes", [1, 4])
def test_a_result_is_drawn_with_its_steps(classes):
    steps = []
    result = wrapped("pl", Toy(classes), steps=3).predict(photo(), on_step=steps.append)
    draw(result, photo(), "plain.png", class_names=["$a^", "_b", "c", "d"][:classes])
    draw(result, photo(), "steps.png", label=result.mask[0].to(torch.uint8), steps=steps)
    assert (Image.open("plain.png").width, Image.open("steps.png").width) == (1200, 1500)
    draw(result, photo(), "wrong.png", label=result.source_mask[0].to(torch.uint8), steps=steps)
    worsened = [
        (np.array(Image.open(name).convert("RGB")) == (255, 150, 0)).all(2).sum()
        for name in ("steps.png", "wrong.png")
    ]
    assert worsened[0] < worsened[1]
