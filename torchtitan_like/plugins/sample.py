"""Generated text in the log and TensorBoard during training."""

import copy
from typing import Annotated, Any

import torch
import torch.distributed as dist
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.config.section import Section
from torchtitan_like.inference.sampling import Sampling, can_generate, generate, prompt_ids
from torchtitan_like.metrics import log_text
from torchtitan_like.model.names import named_weights, whole
from torchtitan_like.plugins.contract import Plugin
from torchtitan_like.runtime import world
from torchtitan_like.runtime.device import kind_of

Prompts = Annotated[list[str], Field(min_length=1), BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class SampleSettings(Section):
    prompts: Prompts = [""]
    """The texts to continue. An empty one starts a document."""
    freq: PositiveInt = 100
    """Sample every so many steps, and after the last."""
    max_new_tokens: PositiveInt = 64
    """The most tokens to add to each prompt."""
    temperature: NonNegativeFloat = 0.8
    """0 always takes the likeliest token."""
    top_k: NonNegativeInt = 0
    """Keep so many of the likeliest tokens; 0 keeps all."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Of those, keep the fewest whose probabilities add up to this."""


class SamplePlugin(Plugin):
    """Shows generated text in the log and TensorBoard."""

    name = "sample"
    order = 60

    def __init__(self, configurations: dict[str, Any]) -> None:
        super().__init__(configurations)
        self.settings = self.read_table("sample", SampleSettings)

    def callbacks(self, trainer: TrainState) -> list[Callback]:
        if trainer.tokenizer is None:
            raise self.error("sample", f"needs a tokenizer, and {trainer.config.model.name} has none")
        if not can_generate(trainer.blueprint):
            raise self.error("sample", "needs a causal model, or one with generate(prompt, max_new_tokens, pick)")
        for prompt in self.settings.prompts:
            prompt_ids(trainer.tokenizer, prompt)  # A prompt that cannot be used is refused now.
        return [SampleWriter(self.settings)]


class SampleWriter(Callback):
    """Rank 0 generates with an unsplit copy of the model, so neither the layout nor the run's state is involved."""

    def __init__(self, settings: SampleSettings) -> None:
        self.settings = settings

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        if trainer.step % self.settings.freq == 0 or trainer.step == trainer.config.training.steps:
            with trainer.stopwatch("validation"):  # Which does not count against the speed.
                if (model := _gather_model(trainer)) is not None:
                    self._show(trainer, model)
                world.wait_for_all()

    def _show(self, trainer: TrainState, model: nn.Module) -> None:
        settings, training = self.settings, trainer.config.training
        sampling = Sampling(settings.temperature, settings.top_k, settings.top_p, training.seed)
        window = training.seq_len_at(trainer.step)
        for number, prompt in enumerate(settings.prompts, 1):
            text = generate(model, trainer.tokenizer, prompt, settings.max_new_tokens, sampling, window)
            log_text(trainer, f"sample {number}", prompt + text)


@torch.no_grad()
def _gather_model(trainer: TrainState) -> nn.Module | None:
    """A collective that gives rank 0 the whole model. Weights that are whole already are shared, not copied."""
    dims, blueprint, device = trainer.parallel_dims, trainer.blueprint, trainer.device
    by_name = blueprint.state_dict(keep_vars=True)
    own = {by_name[name]: weight for name, weight in named_weights(trainer.model_parts).items()}
    planned = list(named_weights([blueprint]).values())
    stages = torch.tensor([dims.index("pp") if tensor in own else dims.pp for tensor in planned], device=device)
    stages = dims.all_reduce(stages, "pp", op=dist.ReduceOp.MIN)
    home = device if dims.world_size == 1 or _has_room(device, planned) else torch.device("cpu")

    values: dict[int, Tensor] = {}
    for tensor, stage in zip(planned, stages.tolist(), strict=True):
        value = whole(own[tensor].detach().to(device)) if tensor in own else torch.empty_like(tensor, device=device)
        if dims.pp > 1:
            value = value.clone(memory_format=torch.contiguous_format)
            dist.broadcast(value, group=dims.get_group("pp"), group_src=stage)
        if dims.rank == 0:
            value = value.to(home)
            values[id(tensor)] = nn.Parameter(value, requires_grad=False) if isinstance(tensor, nn.Parameter) else value
    return copy.deepcopy(blueprint, values).to(home) if dims.rank == 0 else None


def _has_room(device: torch.device, tensors: list[Tensor]) -> bool:
    if not kind_of(device).is_accelerator:
        return True
    # The driver counts the allocator's cache as used.
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return 2 * sum(tensor.nbytes for tensor in tensors) < torch.cuda.mem_get_info(device)[0] + cached
