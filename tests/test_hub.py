"""Publishing and loading with the real client, against a mock on loopback."""

import os
import subprocess
import sys
from pathlib import Path

from mock_hub import TOKEN, mock_hub

from sitta_sdk.bundled import bundled_models

CLIENT = f"""
import runpy, sys, pytest, torch
from sitta_sdk import MaskRefiner

publish = sys.argv[1]
sys.argv = [publish, "--namespace", "owner"]
runpy.run_path(publish, run_name="__main__")

head, probabilities = MaskRefiner.from_pretrained("refiner-universal"), torch.rand(1, 1, 16, 16)
head.push_to_hub("owner/pushed")
with pytest.raises(FileNotFoundError, match="could not be had"):
    MaskRefiner.from_pretrained("owner/pushed", local_files_only=True, cache_dir="cache")
for repo, options in (
    ("owner/refiner-universal", dict(revision="main", token="{TOKEN}")),
    ("owner/pushed", dict(cache_dir="cache")),
    ("owner/pushed", dict(cache_dir="cache", local_files_only=True, token="hf_wrong")),
):
    loaded = MaskRefiner.from_pretrained(repo, **options)
    assert torch.equal(loaded(probabilities), head(probabilities))
for repo, options in (
    ("owner/absent", dict()),
    ("owner/pushed", dict(revision="v9")),
    ("owner/pushed", dict(token="hf_wrong")),
):
    with pytest.raises(FileNotFoundError, match="could not be had"):
        MaskRefiner.from_pretrained(repo, **options)
"""


def test_publishing_pushing_and_loading_by_repo(tmp_path):
    with mock_hub() as hub:
        environment = {name: value for name, value in os.environ.items() if "HF_" not in name} | {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            "HF_TOKEN": TOKEN,
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
        }
        publish = Path(__file__).parents[1] / "hub" / "publish.py"
        command = [sys.executable, "-c", CLIENT, publish]
        subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=120)
    for name, folder in bundled_models().items():
        assert hub.repos[f"owner/{name}"] == {p.name: p.read_bytes() for p in folder.iterdir()}
    assert set(hub.repos["owner/pushed"]) == {"README.md", "config.json", "model.safetensors"}
