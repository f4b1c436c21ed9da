"""The examples run."""

import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from layouts import write
from PIL import Image
from toys import labelled, photo

EXAMPLES = Path(__file__).parents[1] / "examples"
WITHOUT_TORCH = (
    "import runpy, sys; sys.modules.update(torch=None, sitta_sdk=None, onnx=None); "
    "del sys.argv[0]; runpy.run_path(sys.argv[0])"
)


@pytest.mark.parametrize(
    "name", sorted({path.stem for path in EXAMPLES.glob("*.py")} - {"run_onnx"})
)
def test_example(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, ".", "."])
    for index, (image, mask) in enumerate(labelled(2)):
        write(tmp_path / f"images/{index}.png", image)
        write(tmp_path / f"masks/{index}.png", mask)
    runpy.run_path(str(EXAMPLES / f"{name}.py"))
    assert capsys.readouterr().out

    if name == "export_onnx":
        write(tmp_path / "photo.jpg", photo(size=(50, 70)))
        arguments = [EXAMPLES / "run_onnx.py", "adaptive.onnx", "photo.jpg", "mask.png"]
        subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *arguments], check=True)
        assert Image.open("mask.png").size == (70, 50)
