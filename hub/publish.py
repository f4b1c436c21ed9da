"""Upload every model in this folder to the Hugging Face Hub, as NAMESPACE/<its folder's name>.

Log in first, with `hf auth login` or HF_TOKEN.
"""

import argparse
from pathlib import Path

from huggingface_hub import HfApi

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--namespace", required=True, help="your user or organisation on the Hub")
    parser.add_argument("--private", action="store_true")
    options, api = parser.parse_args(), HfApi()
    for config in sorted(Path(__file__).parent.glob("*/config.json")):
        repo = f"{options.namespace}/{config.parent.name}"
        url = api.create_repo(repo, private=options.private, exist_ok=True)
        files = ["*.json", "model.safetensors", "README.md"]
        api.upload_folder(repo_id=repo, folder_path=config.parent, allow_patterns=files)
        print(url)
