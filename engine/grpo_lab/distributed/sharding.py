"""FSDP for a run that trains all weights: each rank holds a slice of the fp32 master, its gradients and its optimiser.

The working copy stays whole on every rank. It is the gathered weights, which sampling needs anyway, and it does all the
computing. Checkpoints are gathered too, so they are the same files as one process writes.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, distribute_tensor
from torch.utils._pytree import tree_map_only

from grpo_lab.models.all_weights import weight_pairs
from grpo_lab.models.policy import Policy


def shard_master(policy: Policy) -> None:
    assert policy.master
    fully_shard(policy.master, mesh=init_device_mesh(policy.device.type, (dist.get_world_size(),)))


def scatter_gradients(policy: Policy) -> None:
    """Adds the ranks' mean of the working copy's gradients, in fp32, to each one's slice of the master's."""
    for working, exact in weight_pairs(policy):
        assert isinstance(exact, DTensor) and working.grad is not None
        own = DTensor.from_local(working.grad.float() / dist.get_world_size(), exact.device_mesh, [Partial()])
        mean = own.redistribute(placements=exact.placements)
        exact.grad, working.grad = mean if exact.grad is None else exact.grad.add_(mean), None


def gathered(state: Any) -> Any:
    """Every rank calls it, and the first gets the state whole, on its CPU. Tied weights stay tied."""
    seen: dict[int, Tensor | None] = {}

    def whole(tensor: DTensor) -> Tensor | None:
        if id(tensor) not in seen:
            full = tensor.full_tensor().detach()
            seen[id(tensor)] = None if dist.get_rank() else full.cpu()
        return seen[id(tensor)]

    return tree_map_only(DTensor, whole, state)


def load_own_slices(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    """From an optimiser's whole state."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for number, moments in state["state"].items():
        weight = weights[number]
        for name, value in moments.items():
            if isinstance(value, Tensor) and value.shape == weight.shape:
                moments[name] = distribute_tensor(value, weight.device_mesh, weight.placements, src_data_rank=None)
    optimizer.load_state_dict(state)
