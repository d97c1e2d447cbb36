"""`JobConfig`: every section of a config file."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic import Field, PrivateAttr, model_validator

from torchtitan_like.config.checkpoint import Checkpoint
from torchtitan_like.config.data import Data, Validation
from torchtitan_like.config.distillation import Distillation
from torchtitan_like.config.faults import Comm, Faults
from torchtitan_like.config.job import Job
from torchtitan_like.config.metrics import Metrics, Profiling
from torchtitan_like.config.optim import LRScheduler, Optimizer
from torchtitan_like.config.parallelism import ActivationCheckpoint, Compile, Parallelism
from torchtitan_like.config.section import Section
from torchtitan_like.config.training import Model, Training


@dataclass(frozen=True)
class _Attached:
    """Values that travel with a config but are no settings, so comparisons of configs ignore them."""

    overridden: dict[str, Any] = field(default_factory=dict, compare=False)
    stored_run: Any = field(default=None, compare=False)


class JobConfig(Section):
    """Everything that defines a run."""

    job: Job = Field(default_factory=Job)
    model: Model = Field(default_factory=Model)
    training: Training = Field(default_factory=Training)
    data: Data = Field(default_factory=Data)
    distillation: Distillation = Field(default_factory=Distillation)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    lr_scheduler: LRScheduler = Field(default_factory=LRScheduler)
    parallelism: Parallelism = Field(default_factory=Parallelism)
    activation_checkpoint: ActivationCheckpoint = Field(default_factory=ActivationCheckpoint)
    compile: Compile = Field(default_factory=Compile)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    validation: Validation = Field(default_factory=Validation)
    metrics: Metrics = Field(default_factory=Metrics)
    profiling: Profiling = Field(default_factory=Profiling)
    faults: Faults = Field(default_factory=Faults)
    comm: Comm = Field(default_factory=Comm)
    plugins: dict[str, Any] = Field(default_factory=dict)
    """Each plugin's own settings, as `[plugins.NAME]`."""

    _unhonoured: dict[str, tuple[Any, str | None]] = PrivateAttr(default_factory=dict)
    _attached: _Attached = PrivateAttr(default_factory=_Attached)

    @model_validator(mode="after")
    def _check_zeros(self) -> Self:
        """Allow no steps, or a rate of 0, only in a run that starts from other weights."""
        for key, value in {"training.steps": self.training.steps, "optimizer.lr": self.optimizer.lr}.items():
            if value == 0 and not (self.checkpoint.initial_load_path or self.checkpoint.initial_load_in_hf):
                raise ValueError(f"{key} = 0 would leave the weights random; make it greater than 0")
        return self

    @property
    def overridden(self) -> dict[str, Any]:
        """For each key that a flag or an override set: what the file had there, or None."""
        return self._attached.overridden

    @property
    def stored_run(self) -> Any:
        """The `StoredRun` that `resolve` has read, or None. It is attached because builders get only the config."""
        return self._attached.stored_run

    def attach(self, **values: Any) -> None:
        """Set `overridden` or `stored_run`, for this config and the copies made from now on."""
        self._attached = replace(self._attached, **values)

    @property
    def unhonoured(self) -> dict[str, tuple[Any, str | None]]:
        """The torchtitan features that the file switches on and we lack, each with its value and what to use instead.

        Loading only notes them. `refuse_lacking` refuses them before training.
        """
        return self._unhonoured

    def at_length(self, seq_len: int) -> Self:
        """Return the config with one sequence length in place of a schedule. The other sections are shared."""
        if not self.training.seq_len_schedule:
            return self
        training = self.training.model_copy(update={"seq_len": seq_len, "seq_len_schedule": []})
        return self.model_copy(update={"training": training})

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle a config with outside sections as tables, since its class exists only in this process."""
        if type(self) is JobConfig:
            return super().__reduce_ex__(protocol)
        from torchtitan_like.config.load import config_from_dict, to_dict

        return config_from_dict, (to_dict(self),)
