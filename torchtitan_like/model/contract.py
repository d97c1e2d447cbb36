"""Everything that the trainer may ask of a model. docs/contract.md explains each part."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from torchtitan_like.nn import Ends, ExtraInput, KVCache, Sharding, Traits


class TrainableModel(Protocol):
    """An `nn.Module` needs only `forward(tokens)` and `init_weights()`. Each further member unlocks something."""

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor | None = None,
        document_ids: Tensor | None = None,
        cache: KVCache | None = None,
        sample_weights: Tensor | None = None,
        ends: Ends = ...,
        **extra_inputs: Tensor,
    ) -> Tensor:
        """Tokens [batch, seq] to predictions. Of the five optional arguments, it gets only those that it names."""

    def init_weights(self, buffer_device: torch.device | None = None) -> None:
        """Set every parameter, without reading another. A buffer that it leaves alone keeps the constructor's value."""

    def embed(self, tokens: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """The first hidden state, [batch, seq, dim]."""

    def head(self, hidden: Tensor) -> Tensor:
        """The predictions, which `forward` must return as they are. With it, no microbatch's logits exist whole."""

    sharding: Sharding
    """With `embed` and `head`, it allows tensor, context and pipeline parallel."""
    traits: Traits
    """What need not be probed."""
    numbers_are_labels: bool
    """Whether blocks that differ only in their own number compute alike, so that the probes need not run them all."""
    extra_inputs: Mapping[str, ExtraInput]
    """The batch's inputs of fixed shape for each sample, by name."""
    image_encoder: tuple[str, ...]
    """The modules and parameters that only images reach. With it, `forward` gets a batch's `images`."""

    def image_example(self) -> tuple[list[int], dict[str, Tensor], dict[str, Tensor]]:
        """The ids of one typical image, their further inputs for each token, and its entry of `Images`."""

    mask_token_id: int
    """For the export of a model that is not causal."""

    def generate(self, prompt: Tensor, max_new_tokens: int, pick: Callable[[Tensor], Tensor]) -> Tensor:
        """In place of sampling one token after another."""

    max_positions: int | None
    """The longest sequence that it can take, which generation keeps to."""

    parameter_roles: Mapping[str, str]
    """By name, for weight decay and Muon, where module and shape mislead: `gain`, `head`, `matrix` or `other`."""

    def objection(self, setting: str, value: int, seq_len: int) -> str | None:
        """What speaks against `document_masking`, `cache_with_images`, or a degree such as `tensor_parallel_degree`."""

    def get_attention_masks(self, input_batch: Tensor, tokenizer: Any, extra_inputs: Mapping[str, Tensor]) -> Any:
        """torchtitan's: what `forward` gets as `attention_masks`, if the args' `attn_type` is flex or varlen."""

    # These may be on any module of the model.
    def flops_per_token(self, seq_len: int) -> int:
        """Forward and backward, of the module with all that it holds."""

    def qk_clip_powers(self) -> Mapping[str, list[float]]:
        """Of attention: for each linear, the power of QK-clip's factor that each of one head's rows takes."""

    float32_parameters: tuple[str, ...]
    """Those of its own that stay in float32 where the others are cast to bfloat16, such as a router's weight."""

    def init_added_parameters(self) -> None:
        """Set what a plugin added, which `init_weights` cannot know."""

    added_parameters: tuple[str, ...]
    """Their names, which the weights that a run starts from may lack."""
    split_dims: Mapping[str, Mapping[str, int]]
    """Of a linear with further parameters: where tensor parallel splits each, as a `column` and as a `row`."""
    compile_options: Mapping[str, Any]
    """What it needs of `torch.compile`."""
    gathered_as: Callable[[Tensor], Tensor]
    """Of a block's linear: wraps its weight in a tensor that has FSDP's `fsdp_pre_all_gather`."""


class ModelArgs(Protocol):
    """A flavor: a dataclass, a mapping or a plain object. Every member is optional."""

    vocab_size: int
    """0 takes the tokenizer's."""
    laptop_limits: Mapping[str, int]
    """The most that `verify` and the probes leave of further fields when they shrink the model."""

    def update_from_config(self, job_config: Any) -> None: ...
    def complete(self) -> None:
        """Fill in what follows from other fields, and raise a `ValueError` for an impossible shape."""

    def get_nparams_and_flops(self, model: nn.Module, seq_len: int) -> tuple[int, int]: ...


MEMBERS = frozenset(
    name
    for protocol in (TrainableModel, ModelArgs)
    for name in (*vars(protocol), *protocol.__annotations__)
    if not name.startswith("_")
)


def offered(owner: object, member: str, default: Any = None) -> Any:
    """An optional member of a model or its args. The trainer looks for none in any other way."""
    if member not in MEMBERS:
        raise KeyError(f"{member} is not in the contract")
    return getattr(owner, member, default)


def own_objection(model: nn.Module, setting: str, value: int, seq_len: int) -> str | None:
    objection = offered(model, "objection")
    return objection(setting, value, seq_len) if objection else None
