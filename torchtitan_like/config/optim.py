"""`[optimizer]` and `[lr_scheduler]`."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from torchtitan_like.config.section import Section, require_rising
from torchtitan_like.errors import did_you_mean

BuiltIn = Literal["AdamW", "Adam", "SGD", "Muon"]
BUILT_IN = get_args(BuiltIn)


def _check_name(name: str) -> str:
    is_dotted = "." in name and all(part.isidentifier() for part in name.split("."))
    if name not in BUILT_IN and not is_dotted:
        raise ValueError(f"expected {'|'.join(BUILT_IN)} or package.Class{did_you_mean(name, BUILT_IN)}")
    return name


Algorithm = Annotated[BuiltIn | str, AfterValidator(_check_name)]
Decay = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class ParameterGroup(Section):
    """One entry of `[[optimizer.groups]]`. Where several match a parameter, the later one wins, key by key."""

    pattern: str
    """Which parameters, by name, with `*`, `?` and `[0-3]` as in a shell: `layers.*.attention.*`."""
    name: Algorithm | None = None
    """The algorithm for these parameters."""
    args: dict[str, Any] | None = None
    """Further arguments for their optimizer's class. They add to `optimizer.args`, unless `name` is another class."""
    lr: NonNegativeFloat | None = None
    """Their peak learning rate."""
    lr_scale: NonNegativeFloat | None = None
    """A factor on their peak learning rate, so that they follow a sweep of `optimizer.lr`."""
    weight_decay: NonNegativeFloat | None = None
    """Their weight decay, also if they are norms or biases."""
    beta1: Decay | None = None
    """Their `optimizer.beta1`."""
    beta2: Decay | None = None
    """Their `optimizer.beta2`."""
    eps: PositiveFloat | None = None
    """Their `optimizer.eps`."""
    momentum: Decay | None = None
    """Their `optimizer.momentum`."""


class Optimizer(Section):
    """The update rule."""

    name: Algorithm = "AdamW"
    """The algorithm, or any torch optimizer as `package.Class`. Muon leaves all but the hidden matrices to AdamW."""
    args: dict[str, Any] = {}
    """For a `package.Class`: its arguments besides `lr` and `weight_decay`."""
    lr: NonNegativeFloat = 8e-4
    """The peak learning rate. Muon's updates are scaled to suit the same rate as AdamW's."""
    weight_decay: NonNegativeFloat = 0.1
    """For all but norms and biases. Adam adds it to the gradient; the others shrink the weights directly."""
    beta1: Decay = 0.9
    """Decay of Adam's and AdamW's mean gradient."""
    beta2: Decay = 0.95
    """Decay of Adam's and AdamW's mean squared gradient."""
    eps: PositiveFloat = 1e-8
    """Added to Adam's and AdamW's denominator."""
    momentum: Decay | None = None
    """Momentum of Muon (unset: 0.95) and SGD (unset: none)."""
    newton_schulz_steps: Annotated[int, Field(ge=1, le=20)] = 5
    """Iterations with which Muon orthogonalises an update."""
    qk_clip: PositiveFloat | None = None
    """After each step, scale a head's queries and keys so that its largest attention logit is at most this."""
    state_dtype: Literal["float32", "bfloat16"] = "float32"
    """Of the momenta and mean squares. bfloat16 halves their memory, and is rounded stochastically."""
    groups: list[ParameterGroup] = []
    """Other settings for the parameters whose names match a pattern."""
    whole_tensors: bool = False
    """Give a `package.Class` whole parameters even if it seems to treat each element alone."""

    @property
    def outside_names(self) -> set[str]:
        """The classes that it names."""
        return {name for name in (self.name, *(group.name for group in self.groups)) if name and name not in BUILT_IN}

    def left_to_classes(self) -> set[str]:
        """Unset keys that a class may be unable to honour. A stored config omits them, or it would set them."""
        keys = {"weight_decay", "beta1", "beta2", "eps", "newton_schulz_steps"}
        return keys - self.model_fields_set if self.outside_names else set()


class Restart(Section):
    """One entry of `[[lr_scheduler.restarts]]`. The decay's keys default to those of `[lr_scheduler]`."""

    step: Annotated[int, Field(ge=2)]
    """The first step of a new warmup, stable and decay. The one before it ends there."""
    lr_scale: PositiveFloat = 1.0
    """Its peak, as a share of `optimizer.lr`."""
    warmup_steps: NonNegativeInt = 0
    """Steps from the rate before it to that peak."""
    decay_ratio: Fraction | None = None
    """The share of its own steps in which the rate decays."""
    decay_type: Literal["linear", "cosine", "sqrt"] | None = None
    """The shape of its decay."""
    min_lr_factor: Fraction | None = None
    """Where its decay ends, as a share of its peak."""


class LRScheduler(Section):
    """Warmup, stable, decay."""

    warmup_steps: NonNegativeInt = 10
    """Steps until the peak."""
    decay_ratio: Fraction | None = None
    """The share of the steps, at the end, in which the rate decays. Unset: all after the warmup."""
    decay_type: Literal["linear", "cosine", "sqrt"] = "linear"
    """The shape of the decay."""
    min_lr_factor: Fraction = 0.0
    """Where the decay ends, as a share of the peak."""
    total_steps: PositiveInt | None = None
    """The schedule's length, so that changing `training.steps` does not move the rate. Unset: `training.steps`."""
    restarts: list[Restart] = []
    """Later stages, each with a schedule of its own."""

    @model_validator(mode="after")
    def _check_restarts(self) -> Self:
        require_rising("restarts", self.restarts)
        return self
