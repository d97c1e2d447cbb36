"""`[parallelism]`, `[activation_checkpoint]` and `[compile]`: settings that never change the run."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, field_validator, model_validator

from torchtitan_like.config.section import Section


class Parallelism(Section):
    """How the work is split. The degrees, except the expert one, multiply to the number of processes."""

    data_parallel_replicate_degree: PositiveInt = 1
    """The number of full copies of the model. If each copy is also sharded, this is HSDP."""
    data_parallel_shard_degree: Annotated[int, Field(ge=-1)] = -1
    """Ranks over which FSDP shards each copy; -1 takes the ranks that the other degrees leave."""
    fsdp_reshard_after_forward: Literal["default", "always", "never"] = "default"
    """Whether FSDP frees a block's gathered weights after its forward pass. `default` does, except in a pipeline or
    when they fit in the GPU's memory."""
    tensor_parallel_degree: PositiveInt = 1
    """Ranks that split each matrix, with sequence parallel and a vocabulary-parallel loss."""
    enable_async_tensor_parallel: bool = False
    """Overlap tensor parallel's collectives with its matrix products, in compiled blocks on GPUs joined by NVLink."""
    context_parallel_degree: PositiveInt = 1
    """Ranks that split each sequence."""
    expert_parallel_degree: PositiveInt = 1
    """Ranks that split the experts. They are not extra ranks, but those of the shard, context and tensor axes."""
    pipeline_parallel_degree: PositiveInt = 1
    """Ranks that split the layers."""
    pipeline_parallel_schedule: Literal[
        "GPipe", "1F1B", "Interleaved1F1B", "InterleavedZeroBubble", "ZBVZeroBubble", "DualPipeV"
    ] = "1F1B"
    """The order of work in the pipeline. All but the first two give each rank several stages."""
    pipeline_parallel_microbatch_size: PositiveInt | None = None
    """Samples per pipeline microbatch. Unset: the largest that leaves four microbatches per pipeline rank."""
    pipeline_parallel_stage_layers: list[Annotated[int, Field(ge=0)]] | None = None
    """The number of layers in each stage. Unset: balanced by cost, counting the embedding and the head."""

    @field_validator("data_parallel_shard_degree")
    @classmethod
    def _not_zero(cls, degree: int) -> int:
        if degree == 0:
            raise ValueError("use 1 or more, or -1 for the remaining ranks")
        return degree


class ActivationCheckpoint(Section):
    """Recomputing activations in the backward pass instead of keeping them."""

    mode: Literal["none", "selective", "full"] = "none"
    """Save memory by recomputing activations in the backward pass: `selective` some of them, and `full` all."""
    selective_ac_option: Literal["op"] | PositiveInt = "op"
    """What `selective` recomputes: `op` all but matrix products and attention, and a number N every Nth block."""
    offload: bool = False
    """With `full`, keep the blocks' inputs in the host's memory instead of the GPU's."""

    @model_validator(mode="after")
    def _offloads_only_inputs(self) -> Self:
        if self.offload and self.mode != "full":
            raise ValueError('offload = true needs mode = "full"')
        return self

    @field_validator("selective_ac_option", mode="before")
    @classmethod
    def _quoted_number(cls, option: object) -> object:
        return int(option) if isinstance(option, str) and option.isdecimal() else option


class Compile(Section):
    """`torch.compile`, block by block."""

    enable: bool | Literal["auto"] = "auto"
    """Use `torch.compile`. `auto` does when the run is long enough to win back the time that compiling takes."""
    components: list[Literal["model", "loss"]] = ["model", "loss"]
    """What to compile."""
    autotune: bool = False
    """On a GPU, try several kernels for flex attention and matrix products, and keep the fastest. It takes minutes."""
