"""PyTorch's parallel wrappers train to the same bits as on Gloo. A sum of two ranks has only one order."""

import unittest
from collections.abc import Callable

import torch
import torch._dynamo  # an optimizer would import it anew on each rank
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from ranks import assert_equal, on_ranks


def train(model: nn.Module, seed: int, optimizer: torch.optim.Optimizer | None = None) -> list[torch.Tensor]:
    optimizer = optimizer or torch.optim.Adam(model.parameters(), lr=0.01)
    torch.manual_seed(seed)
    for _ in range(4):
        optimizer.zero_grad()
        model(torch.randn(8, 10)).square().mean().backward()
        optimizer.step()
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach().clone() for p in model.parameters()]


def data_parallel(model: nn.Module) -> list[torch.Tensor]:
    return train(DistributedDataParallel(model, bucket_cap_mb=0.001), dist.get_rank())


def compressed_gradients(model: nn.Module) -> list[torch.Tensor]:
    wrapped = DistributedDataParallel(model)
    wrapped.register_comm_hook(powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2), powerSGD_hook.powerSGD_hook)
    return train(wrapped, dist.get_rank())


def fully_sharded(model: nn.Module) -> list[torch.Tensor]:
    mesh = init_device_mesh("cpu", (2,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return train(model, dist.get_rank())


def tensor_parallel(model: nn.Module) -> list[torch.Tensor]:
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))["tp"]
    assert dist.get_backend(mesh.get_group()) == dist.get_backend()
    return train(parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()}), 0)


def sharded_optimizer(model: nn.Module) -> list[torch.Tensor]:
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    parameters = train(DistributedDataParallel(model), dist.get_rank(), optimizer)
    optimizer.consolidate_state_dict(0)
    states = optimizer.state_dict()["state"].values() if dist.get_rank() == 0 else []
    return parameters + [state["exp_avg"] for state in states]


def compare(program: Callable[[nn.Module], list[torch.Tensor]]) -> Callable[..., None]:
    @on_ranks(2, joins=False)
    def test(self: unittest.TestCase, rank: int, store: dist.Store) -> None:
        results = {}
        for backend in ("tutti", "gloo"):
            dist.init_process_group(backend, store=dist.PrefixStore(backend, store), rank=rank, world_size=2)
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(10, 32), nn.GELU(), nn.Linear(32, 7))
            before = model[0].weight.detach().clone()
            results[backend] = program(model)
            self.assertFalse(torch.equal(results[backend][0], before))
            dist.barrier()
            dist.destroy_process_group()
        assert_equal(results["tutti"], results["gloo"])

    return test


class Programs(unittest.TestCase):
    test_distributed_data_parallel = compare(data_parallel)
    test_power_sgd = compare(compressed_gradients)
    test_fully_shard = compare(fully_sharded)
    test_tensor_parallelism = compare(tensor_parallel)
    test_zero_redundancy_optimizer = compare(sharded_optimizer)
