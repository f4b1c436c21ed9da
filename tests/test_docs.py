"""The Python snippets of the README and the docs run."""

import re
from pathlib import Path

import pytest
from layouts import write
from toys import Toy, images, labelled, photo, wrapped

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), *sorted(ROOT.glob("hub/*/README.md"))]
SNIPPETS = {
    str(page.relative_to(ROOT)): found
    for page in PAGES
    if (found := re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))
}


@pytest.mark.parametrize("page", SNIPPETS)
def test_snippets_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hub").symlink_to(ROOT / "hub")
    write(tmp_path / "photo.jpg", photo())
    for index, (image, mask) in enumerate(labelled(2)):
        write(tmp_path / f"images/{index}.png", image)
        write(tmp_path / f"masks/{index}.png", mask)
    model = Toy(11)
    given = {"model": model, "images": images(), "segmenter": wrapped("auto", model)}
    names = dict(given)
    for snippet in SNIPPETS[page]:
        exec(snippet, names)
    assert names.keys() - given.keys() - {"__builtins__"}
