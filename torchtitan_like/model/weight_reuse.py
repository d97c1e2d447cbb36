"""Finds a weight that one pass reads several times. torch cannot put off the gradient of such a weight."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchtitan_like.model.cheap_copy import zeros_for_buffers
from torchtitan_like.model.probe_model import CPU_DEVICE, ProbeModel
from torchtitan_like.nn.kernels import CPUKernels, on_cpu_tensors
from torchtitan_like.runtime.device import seeded


def may_reuse_weights(blueprint: nn.Module) -> bool:
    """False if a pass of the probe model reads each trained weight at most once for each of its names."""
    try:
        with seeded(0, CPU_DEVICE), torch.no_grad(), on_cpu_tensors(CPUKernels()):
            probed = ProbeModel(blueprint, 2, zeros_for_buffers(blueprint)).draw_batch(12)
            with _Reads(_names_by_storage(blueprint, probed)) as reads:
                probed.run(probed.inputs)
    except Exception:  # It cannot run on a CPU.
        return True
    return any(left < 0 for left in reads.left.values())


def _names_by_storage(blueprint: nn.Module, probed: ProbeModel) -> Counter[UntypedStorage]:
    trained = {name for name, weight in blueprint.named_parameters(remove_duplicate=False) if weight.requires_grad}
    skipped = tuple(f"{block}." for block, runs in probed.runs.items() if not runs)  # They borrow others' weights.
    return Counter(
        weight.untyped_storage()
        for name, weight in probed.model.named_parameters(remove_duplicate=False)
        if name in trained and not name.startswith(skipped)
    )


class _Reads(TorchDispatchMode):
    """Counts down from the reads that each storage may have."""

    def __init__(self, allowed: Counter[UntypedStorage]) -> None:
        super().__init__()
        self.left = allowed

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func.is_view:
            read = {x.untyped_storage() for x in tree_leaves(args) if isinstance(x, Tensor)}
            self.left.subtract(read & self.left.keys())
        return func(*args, **(kwargs or {}))
