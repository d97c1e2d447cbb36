"""torch's private interfaces to collectives, to the stages of a pipeline, and to a rendezvous."""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh


def mend_older_stage(stage: Any) -> None:
    """Two faults of a pipeline stage in torch 2.11.

    If its first pass is an evaluation, its inputs never get a gradient. And where a V turns it greets its own rank,
    which gloo cannot do.
    """
    if torch.__version__ >= "2.13":
        return
    prepare, greetings = stage._prepare_forward_infra, stage._get_init_p2p_neighbors_ops

    def as_for_training(*args: Any, **kwargs: Any) -> Any:
        had, stage.has_backward = stage.has_backward, True
        result = prepare(*args, **kwargs)
        stage.has_backward = had
        return result

    stage._prepare_forward_infra = as_for_training
    stage._get_init_p2p_neighbors_ops = lambda: [op for op in greetings() if op.group_peer != stage.group_rank]


def overlapping_options(mesh: DeviceMesh) -> dict[str, Any]:
    """torch.compile's options for asynchronous tensor parallel, which passes over any group that is not enabled."""
    from torch.distributed import _symmetric_memory

    if enable := getattr(_symmetric_memory, "enable_symm_mem_for_group", None):
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # Deprecated, but the compiler asks.
            enable(group_name(mesh))
    return {"_micro_pipeline_tp": True}


# The functional collectives are the ones that torch.compile traces. They split and join along dimension 0.
def group_name(mesh: DeviceMesh) -> str:
    return mesh._dim_group_names[0]


def wait_for(result: Tensor) -> Tensor:
    """Of a collective that was started."""
    return torch.ops._c10d_functional.wait_tensor(result)


def start_all_gather(x: Tensor, group: str, size: int) -> Tensor:
    return torch.ops._c10d_functional.all_gather_into_tensor(x, size, group)


def start_reduce_scatter(x: Tensor, group: str, size: int) -> Tensor:
    return torch.ops._c10d_functional.reduce_scatter_tensor(x, "sum", size, group)


def start_all_reduce(x: Tensor, group: str) -> Tensor:
    return torch.ops._c10d_functional.all_reduce(x, "sum", group)


def start_all_to_all(rows: Tensor, to_each: list[int], from_each: list[int], group: str) -> Tensor:
    return torch.ops._c10d_functional.all_to_all_single(rows.contiguous(), from_each, to_each, group)


def stop_heartbeats(rendezvous: Any) -> None:
    """Ends the thread that sends them. If it were inside the store as Python exits, the process would abort."""
    rendezvous._stop_heartbeats()
