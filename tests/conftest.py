import gc
import os
import re
from pathlib import Path

import pytest
import torch

# Tests search afresh, and write nothing to the user's home.
os.environ["MESHWRIGHT_CACHE"] = "off"
# The tensors are tiny, and several workers share the cores.
torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow = re.compile("|".join(Path(__file__).with_name("slow.txt").read_text().splitlines()[1:]))
    for item in items:
        if slow.search(item.nodeid):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """Hide from the collector what earlier tests and imports left, which takes seconds to walk."""
    gc.collect()
    gc.freeze()
    return (yield)
