import os
from pathlib import Path

import pytest
import torch

# The models are tiny, so a second thread only adds waiting.
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def data_root():
    if "SITTA_DATA" not in os.environ:
        pytest.skip("SITTA_DATA names no folder of real data")
    return Path(os.environ["SITTA_DATA"])
