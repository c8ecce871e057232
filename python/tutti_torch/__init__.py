"""The torch.distributed back end "tutti", for CPU ranks on one machine. Importing this package registers it."""

import atexit
from typing import Any

import torch
import torch.distributed as dist

from ._built_for import TORCH_VERSION

if torch.__version__ != TORCH_VERSION:
    raise ImportError(
        f"tutti_torch was built for PyTorch {TORCH_VERSION}, but this is {torch.__version__}; install it again, "
        "with pip install --no-build-isolation --no-cache-dir --force-reinstall --no-deps"
    )

from . import _extension
from ._machines import expect_one_machine


def _create_backend(group: Any, _options: object) -> Any:
    ranks = group.global_ranks_in_group
    name = group.group_id if ranks else "default"
    global_ranks = [] if ranks == list(range(group.group_size)) else ranks
    expect_one_machine(group.store, group.group_rank, group.group_size, group.timeout)
    return _extension.connect(group.store, name, group.group_rank, group.group_size, global_ranks, group.timeout)


# With "cuda", such a tensor reaches the back end, whose error says what to use.
dist.Backend.register_backend("tutti", _create_backend, extended_api=True, devices=["cpu", "cuda"])
atexit.register(_extension.close_all)
