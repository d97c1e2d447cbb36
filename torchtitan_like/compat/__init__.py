"""Counterparts of torchtitan's stock builders and helpers under its names, so that a spec ports by its imports."""

import torch
from torch import nn

from torchtitan_like.compat.attention import (
    AttentionMasksType,
    FlexAttentionWrapper,
    ScaledDotProductAttentionWrapper,
    VarlenAttentionWrapper,
    VarlenMetadata,
    create_attention_mask,
    create_varlen_metadata_for_document,
    get_causal_mask_mod,
    get_document_mask_mod,
)
from torchtitan_like.compat.parts import (
    AddedKeys,
    BaseModelArgs,
    BaseStateDictAdapter,
    DatasetConfig,
    ModelProtocol,
    ParallelAwareDataloader,
    TransformerModelArgs,
    apply_ac,
    apply_cp_to_attention_module,
    get_dense_model_nparams_and_flops,
    logger,
    maybe_enable_async_tp,
)
from torchtitan_like.config import JobConfig
from torchtitan_like.data import build_dataloader, build_tokenizer
from torchtitan_like.metrics import build_metrics_processor
from torchtitan_like.optim import LRSchedulersContainer, OptimizersContainer, build_lr_schedulers, build_optimizers
from torchtitan_like.parallel.parallelize import parallelize, pipeline
from torchtitan_like.protocols import IGNORE_INDEX
from torchtitan_like.protocols import DataLoader as BaseDataLoader
from torchtitan_like.protocols import Tokenizer as BaseTokenizer
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.step.objective.losses import CrossEntropy, build_cross_entropy_loss
from torchtitan_like.step.validation import build_validator
from torchtitan_like.train_spec import TrainSpec, get_train_spec, register_train_spec

build_hf_tokenizer = build_tiktoken_tokenizer = build_tokenizer
build_text_dataloader = build_hf_dataloader = build_dataloader
build_optimizers_with_moe_load_balancing = build_optimizers  # The trainer balances the routers of `nn` by itself.
parallelize_llama = parallelize_qwen3 = parallelize_deepseekv3 = parallelize
pipeline_llm = pipeline_llama = pipeline
cross_entropy_loss = CrossEntropy()
trunc_normal_ = nn.init.trunc_normal_
StateDictAdapter = BaseStateDictAdapter
TORCH_DTYPE_MAP = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32}
Job = Model = Training = Validation = Optimizer = LRScheduler = Parallelism = ActivationCheckpoint = AddedKeys
Compile = Checkpoint = Metrics = Profiling = Comm = Debug = Experimental = AddedKeys

__all__ = [
    "IGNORE_INDEX",
    "TORCH_DTYPE_MAP",
    "ActivationCheckpoint",
    "AttentionMasksType",
    "BaseDataLoader",
    "BaseModelArgs",
    "BaseStateDictAdapter",
    "BaseTokenizer",
    "Checkpoint",
    "Comm",
    "Compile",
    "DatasetConfig",
    "Debug",
    "Experimental",
    "FlexAttentionWrapper",
    "Job",
    "JobConfig",
    "LRScheduler",
    "LRSchedulersContainer",
    "Metrics",
    "Model",
    "ModelProtocol",
    "Optimizer",
    "OptimizersContainer",
    "ParallelAwareDataloader",
    "ParallelDims",
    "Parallelism",
    "Profiling",
    "ScaledDotProductAttentionWrapper",
    "StateDictAdapter",
    "TrainSpec",
    "Training",
    "TransformerModelArgs",
    "Validation",
    "VarlenAttentionWrapper",
    "VarlenMetadata",
    "apply_ac",
    "apply_cp_to_attention_module",
    "build_cross_entropy_loss",
    "build_hf_dataloader",
    "build_hf_tokenizer",
    "build_lr_schedulers",
    "build_metrics_processor",
    "build_optimizers",
    "build_optimizers_with_moe_load_balancing",
    "build_text_dataloader",
    "build_tiktoken_tokenizer",
    "build_validator",
    "create_attention_mask",
    "create_varlen_metadata_for_document",
    "cross_entropy_loss",
    "get_causal_mask_mod",
    "get_dense_model_nparams_and_flops",
    "get_document_mask_mod",
    "get_train_spec",
    "logger",
    "maybe_enable_async_tp",
    "parallelize_deepseekv3",
    "parallelize_llama",
    "parallelize_qwen3",
    "pipeline_llama",
    "pipeline_llm",
    "register_train_spec",
    "trunc_normal_",
]
