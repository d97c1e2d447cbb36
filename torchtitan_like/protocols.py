"""What the trainer passes to each builder of a `TrainSpec`, and what it expects back."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, runtime_checkable

from torch import Tensor, device, nn
from torch.optim import Optimizer

from torchtitan_like.config import JobConfig
from torchtitan_like.config import optim as optim_config
from torchtitan_like.runtime.dims import ParallelDims

IGNORE_INDEX = -100
"""The label of a token that is not trained."""

Batch = tuple[dict[str, Tensor], Tensor]
"""`({"input": tokens, ...}, labels)`, with the labels already shifted and one row per sample in every tensor.

Three optional keys belong to the loss. `loss_weights` [rows, seq] scales each token's loss. `loss_denominator` [rows]
is what each sample adds to the denominator, in place of its count of labels. `token_mask` [rows, seq] is false for
padding, which otherwise is whatever follows a document's last label. Other keys go to `forward`.
`images` may be an `nn.images.Images`, in which a sample has any number of rows.
"""
Pair = tuple[Sequence[int], Sequence[int]]
"""The ids of a context, and those of a continuation."""


class Score(NamedTuple):
    log_probability: float
    """Of the whole continuation, in nats."""
    is_greedy: bool
    """Whether each of its tokens is the likeliest."""


class Tokenizer(Protocol):
    @property
    def vocab_size(self) -> int: ...
    def encode(self, text: str) -> list[int]: ...
    def decode(self, ids: Sequence[int]) -> str: ...


class DataLoader(Protocol):
    """Yields this data rank's batches. A step takes as many as fill the rank's share of the global batch.

    A state with `"layout_independent": True` is saved once and loads on any number of ranks; any other, per rank.
    """

    def __iter__(self) -> Iterator[Batch]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


@runtime_checkable
class TracesSamples(Protocol):
    """A loader that knows each sample by its index in the run, as the default one does."""

    @property
    def source_names(self) -> list[str]: ...
    def latest_samples(self) -> tuple[range, Sequence[int]]:
        """The global batch that was last handed out, and this rank's share of it, row by row."""

    def latest_mix(self) -> Any:
        """A JSON value that is equal for batches that are drawn alike, or None if they come in order."""

    def source_of(self, index: int) -> int: ...
    def origin_of(self, index: int) -> dict[str, Any]:
        """Its source, and the files and lines of its documents."""

    def latest_batches(self, count: int) -> list[int]:
        """Their numbers, as `data.skip_steps` counts."""

    def skip(self, batches: list[int]) -> None:
        """Take these as `data.skip_steps` from the next state on that is loaded."""


class LossFunction(Protocol):
    """The sum of token losses over any slice of a batch. It also gets `weights=` when the batch has them."""

    def __call__(self, predictions: Tensor, labels: Tensor, /) -> Tensor: ...


class Optimizers(Protocol):
    def __iter__(self) -> Iterator[Optimizer]: ...
    def step(self) -> None: ...
    def zero_grad(self) -> None: ...


class LRSchedulers(Protocol):
    def step(self) -> None: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, state: dict[str, Any], /) -> None: ...


class MetricsProcessor(Protocol):
    def should_log(self, step: int) -> bool: ...
    def log(
        self,
        step: int,
        global_avg_loss: float,
        global_max_loss: float,
        grad_norm: float,
        extra_metrics: dict[str, Any] | None = None,
    ) -> None: ...
    def log_validation(self, loss: float, step: int, extra_metrics: dict[str, Any] | None = None) -> None: ...
    def close(self) -> None: ...


class Validator(Protocol):
    def should_validate(self, step: int) -> bool: ...
    def validate(self, model_parts: list[nn.Module], step: int) -> dict[str, float] | None: ...


class ValidationContext(Protocol):
    """A validator that calls the model itself does so within `validation_context()`, for the kernels of training."""

    @property
    def runner(self) -> Any:
        """The run's `Runner`, through which the default validator evaluates."""

    def __call__(self) -> AbstractContextManager[Any]: ...


class StateDictAdapter(Protocol):
    def to_hf(self, state_dict: dict[str, Any]) -> dict[str, Any]: ...
    def from_hf(self, hf_state_dict: dict[str, Any]) -> dict[str, Any]: ...


class PipelineSchedule(Protocol):
    def step(self, *args: Any, **kwargs: Any) -> Any: ...
    def eval(self, *args: Any, **kwargs: Any) -> Any: ...


class ParallelizeFn(Protocol):
    def __call__(self, model: nn.Module, parallel_dims: ParallelDims, job_config: JobConfig, /) -> nn.Module: ...


class PipeliningFn(Protocol):
    """Returns the schedule, this rank's parts of the model, and whether they include the first and the last stage."""

    def __call__(
        self,
        model: nn.Module,
        parallel_dims: ParallelDims,
        job_config: JobConfig,
        device: device,
        model_args: Any,
        parallelize_fn: ParallelizeFn,
        loss_fn: LossFunction,
        /,
    ) -> tuple[PipelineSchedule, list[nn.Module], bool, bool]: ...


class BuildOptimizersFn(Protocol):
    def __call__(
        self, model_parts: list[nn.Module], config: optim_config.Optimizer, parallel_dims: ParallelDims, /
    ) -> Optimizers: ...


class BuildLRSchedulersFn(Protocol):
    def __call__(self, optimizers: Optimizers, config: optim_config.LRScheduler, steps: int, /) -> LRSchedulers: ...


class BuildDataLoaderFn(Protocol):
    def __call__(self, *, dp_world_size: int, dp_rank: int, tokenizer: Any, job_config: JobConfig) -> DataLoader: ...


class BuildTokenizerFn(Protocol):
    def __call__(self, job_config: JobConfig, /) -> Tokenizer: ...


class BuildLossFn(Protocol):
    def __call__(self, job_config: JobConfig, /, *, parallel_dims: ParallelDims) -> LossFunction: ...


class BuildValidatorFn(Protocol):
    def __call__(
        self,
        *,
        job_config: JobConfig,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        parallel_dims: ParallelDims,
        loss_fn: LossFunction,
        validation_context: ValidationContext,
        maybe_enable_amp: AbstractContextManager[Any],
        metrics_processor: MetricsProcessor,
        pp_schedule: PipelineSchedule | None,
        pp_has_first_stage: bool,
        pp_has_last_stage: bool,
    ) -> Validator: ...


class BuildMetricsProcessorFn(Protocol):
    def __call__(self, job_config: JobConfig, parallel_dims: ParallelDims, model_args: Any, /) -> MetricsProcessor: ...


class BuildStateDictAdapter(Protocol):
    def __call__(self, model_args: Any, hf_assets_path: str | None, /) -> StateDictAdapter: ...


class Spec(Protocol):
    """What plugins and imports read of a `TrainSpec`."""

    model_args: Mapping[str, Any]
    build_tokenizer_fn: BuildTokenizerFn | None
    state_dict_adapter: BuildStateDictAdapter | None

    @property
    def model_cls(self) -> Callable[[Any], nn.Module]: ...
