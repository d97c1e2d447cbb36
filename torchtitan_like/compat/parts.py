"""The base classes and helpers that torchtitan's models, loaders and `parallelize_fn`s import."""

import logging
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

from torchtitan_like.config import JobConfig
from torchtitan_like.config.parallelism import ActivationCheckpoint
from torchtitan_like.console import notice
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.info import blocks_of
from torchtitan_like.parallel.recompute import wrap_blocks
from torchtitan_like.train_spec import get_train_spec


class _AsNotices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notice(self.format(record))


logger = logging.getLogger("torchtitan_like.compat")
logger.setLevel(logging.INFO)
logger.addHandler(_AsNotices())
logger.propagate = False


@dataclass
class BaseModelArgs:
    """Args need no base class here, and both `update_from_config` and `get_nparams_and_flops` are optional."""


@dataclass
class AddedKeys:
    """Stands for each of the config's sections, as the base of a dataclass that adds keys to it."""


class ModelProtocol(nn.Module):
    def __init__(self, model_args: Any = None) -> None:
        super().__init__()


class BaseStateDictAdapter:
    def __init__(self, model_args: Any, hf_assets_path: str | None) -> None:
        self.model_args, self.hf_assets_path = model_args, hf_assets_path


@dataclass
class DatasetConfig:
    path: str
    loader: Callable[..., Any]
    sample_processor: Callable[..., Any]


class ParallelAwareDataloader(StatefulDataLoader):
    """The dataset takes its own share. A checkpoint keeps each data rank's state by itself."""

    def __init__(self, dataset: Any, dp_rank: int, dp_world_size: int, batch_size: int = 1, **options: Any) -> None:
        self.dp_rank, self.dp_world_size = dp_rank, dp_world_size
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*set_vital")
            super().__init__(dataset, batch_size, **options)


def TransformerModelArgs(
    multiple_of: int = 256, ffn_dim_multiplier: float | None = None, max_seq_len: int | None = None, **fields: Any
) -> Any:
    """Args of the built-in Llama from torchtitan's fields and defaults. No length is too long for it."""
    base = get_train_spec("llama3").model_args["8B"]
    width = int((ffn_dim_multiplier or 1) * (8 * fields.get("dim", base.dim) // 3))
    own = {"ffn_dim": width + -width % multiple_of, "head_dim": 0, "rope_theta": 10_000.0}
    return replace(base, **own | fields | {"n_kv_heads": fields.get("n_kv_heads") or 0})


def get_dense_model_nparams_and_flops(
    model_args: Any, model: nn.Module, head_dims: int, seq_len: int
) -> tuple[int, int]:
    """`head_dims` is a key's features plus a value's. Causal attention counts as half, as for every model here."""
    matrices = sum(module.weight.numel() for module in model.modules() if isinstance(module, nn.Linear))
    attention = model_args.n_layers * model_args.n_heads * head_dims * seq_len
    return sum(parameter.numel() for parameter in model.parameters()), 6 * matrices + 3 * attention


def apply_ac(model: nn.Module, ac_config: ActivationCheckpoint, **_: Any) -> None:
    """Selective recomputation keeps the same results as for the built-in models, whatever `op_sac_save_list` says."""
    wrap_blocks(blocks_of(model), ac_config, compiled=False)


def apply_cp_to_attention_module(*args: Any, **kwargs: Any) -> NoReturn:
    raise ConfigError(
        "parallelism.context_parallel_degree needs a model that attends through nn.Masking (see docs/contract.md); "
        "the trainer then splits the sequence itself, so remove apply_cp_to_attention_module"
    )


def maybe_enable_async_tp(job_config: JobConfig, tp_mesh: Any) -> None:
    """There is nothing to do, since a run with `enable_async_tensor_parallel` is refused at its start."""
