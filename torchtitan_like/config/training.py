"""`[model]` and `[training]`."""

import bisect
import itertools
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from torchtitan_like.config.section import Section, UserPath, require_rising

LENGTHS = ("steps", "tokens", "flops", "tokens_per_parameter")
"""The keys of `[training]` that each give the run's length."""
PerToken = Callable[[int], int]
"""What a token costs in a sample of some length."""


class Model(Section):
    """Which spec to train, in which size, with which tokenizer."""

    name: str = "llama3"
    """The model to train, by the name of its `TrainSpec`. `torchtitan-like list` shows the names."""
    flavor: str | None = None
    """One of the model's named sizes. Unset: its first, or the shape of the weights that the run starts from."""
    args: dict[str, Any] = {}
    """Overrides for any field of the flavor, such as dim, n_layers, n_heads, n_kv_heads, ffn_dim or vocab_size."""
    base_args: dict[str, Any] = {}
    """The shape of a smaller model on which you tuned the settings, as overrides of `args`. The initial weights,
    learning rates and weight decay are scaled from that shape to this one."""
    tokenizer: UserPath | None = None
    """`bytes`, a file, a folder, a hub id or `tiktoken:NAME`. Unset: `hf_assets_path` if given, else bytes."""
    hf_assets_path: UserPath | None = None
    """A folder of Hugging Face files (tokenizer, config) that belongs to the model."""


class BatchSizeChange(Section):
    """One entry of `[[training.batch_size_schedule]]`."""

    step: Annotated[int, Field(ge=2)]
    """The first step with the new size."""
    global_batch_size: PositiveInt
    """Samples per step from then on."""


class SeqLenChange(Section):
    """One entry of `[[training.seq_len_schedule]]`."""

    step: Annotated[int, Field(ge=2)]
    """The first step with the new length."""
    seq_len: PositiveInt
    """Tokens per sample from then on."""


class Training(Section):
    """How long to train, on what, in which batches and precision."""

    steps: NonNegativeInt = 100
    """The run's length in optimizer steps. With 0, it only saves the weights of `checkpoint.initial_load_path`."""
    tokens: Annotated[int, Field(gt=0, le=10**18)] | None = None
    """The run's length in tokens, rounded up to whole steps, in place of `steps`."""
    flops: Annotated[float, Field(gt=0, le=1e30)] | None = None
    """The run's length in FLOPs, in place of `steps`."""
    tokens_per_parameter: Annotated[float, Field(gt=0, le=1e9)] | None = None
    """The run's length in tokens per parameter, in place of `steps`. Embeddings and all experts count."""
    max_minutes: PositiveFloat | None = None
    """Save and stop this many minutes after the launch."""
    seq_len: PositiveInt = 256
    """Tokens per sample."""
    local_batch_size: PositiveInt = 8
    """The most samples that one rank puts through the model at once. Lower it to save memory."""
    global_batch_size: PositiveInt | None = None
    """Samples per step, over all ranks. Unset: `local_batch_size` times the data-parallel ranks of the first launch."""
    batch_size_schedule: list[BatchSizeChange] = []
    """Later changes of the global batch size (ramp-up)."""
    seq_len_schedule: list[SeqLenChange] = []
    """Later changes of the sequence length. After a change, the run goes on with text that it has not seen."""
    max_norm: NonNegativeFloat = 1.0
    """Clip the whole model's gradient norm to this; 0 turns clipping off."""
    z_loss: NonNegativeFloat = 0.0
    """The weight of the z-loss, which is the squared log of the softmax denominator. It is logged as `loss/z`."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides the initial weights and the data order."""
    dataset: str | None = None
    """A corpus by name: `python-stdlib` (the default when no data is given), `sample-chat` or `c4`."""
    dataset_path: UserPath | None = None
    """A file, folder, glob or URL: the short form of one `[[data.sources]]` entry."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU when there is one."""
    mixed_precision_param: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of computation; weights stay float32. `auto` takes bfloat16 where that is faster."""
    exact: bool = False
    """Make the run identical, bit for bit, on any number of data-parallel ranks, pipeline stages and threads."""
    enable_cpu_offload: bool = False
    """Keep weights, gradients and optimizer state in host memory."""
    gc_freq: PositiveInt = 50
    """Steps between Python's garbage collections. All ranks collect together, so that none holds the others up."""

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        require_rising("batch_size_schedule", self.batch_size_schedule)
        require_rising("seq_len_schedule", self.seq_len_schedule)
        return self

    def _stretches(self) -> list[tuple[int, int]]:
        """List the first step and the batch size of each part of the run."""
        first = self.global_batch_size or self.local_batch_size
        return [(1, first), *((change.step, change.global_batch_size) for change in self.batch_size_schedule)]

    def batch_size_at(self, step: int) -> int:
        """The global batch size of a step, counted from 1."""
        return [size for start, size in self._stretches() if start <= step][-1]

    @property
    def seq_lens(self) -> list[tuple[int, int]]:
        """(first step, sequence length) for each stretch of the run."""
        return [(1, self.seq_len), *((change.step, change.seq_len) for change in self.seq_len_schedule)]

    @property
    def lengths(self) -> list[int]:
        """Every sequence length, shortest first."""
        return sorted({seq_len for _, seq_len in self.seq_lens})

    def seq_len_at(self, step: int) -> int:
        return [seq_len for start, seq_len in self.seq_lens if start <= max(1, step)][-1]

    def samples_after(self, steps: int) -> int:
        """How many samples the first `steps` steps take."""
        stretches = itertools.pairwise([*self._stretches(), (steps + 1, 0)])
        return sum(size * max(0, min(end, steps + 1) - start) for (start, size), (end, _) in stretches)

    def needs_fsdp(self) -> bool:
        """Tell whether even one rank needs FSDP, which does the offloading, and rounds otherwise than autocast does."""
        return self.enable_cpu_offload or (self.exact and self.mixed_precision_param == "bfloat16")

    def cost_after(self, steps: int, per_token: PerToken = lambda seq_len: 1) -> int:
        """Count the tokens of the first `steps` steps, or with `per_token` their cost."""
        starts = [(min(step - 1, steps), seq_len) for step, seq_len in self.seq_lens]
        return sum(
            (self.samples_after(end) - self.samples_after(start)) * seq_len * per_token(seq_len)
            for (start, seq_len), (end, _) in itertools.pairwise([*starts, (steps, 0)])
        )

    def steps_for(self, budget: float, done: tuple[int, int], per_token: PerToken = lambda seq_len: 1) -> int:
        """Return the fewest steps that spend a budget. `done` is the step and the cost that a branch inherits."""
        budget -= done[1] - self.cost_after(done[0], per_token)
        return bisect.bisect_left(range(2**62), budget, lo=1, key=lambda steps: self.cost_after(steps, per_token))

    def fill_in(self, data_ranks: int, done: tuple[int, int] = (0, 0)) -> None:
        """Fill in an unset global batch size, then `steps` from `tokens`. A second call changes nothing.

        `done` is the step and the tokens of the checkpoint that the run goes on from.
        """
        self.global_batch_size = self.global_batch_size or self.local_batch_size * data_ranks
        if self.tokens is not None:
            self.steps, self.tokens = self.steps_for(self.tokens, done), None
