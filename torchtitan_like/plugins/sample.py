"""Generated text in the log and TensorBoard during training."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from torchtitan_like.callback import Callback, StepResult, TrainState
from torchtitan_like.config.section import Section
from torchtitan_like.hub.inference.during_run import sample
from torchtitan_like.hub.inference.sampling import Sampling, can_generate, prompt_ids
from torchtitan_like.metrics import log_text
from torchtitan_like.plugins.contract import Plugin

Prompts = Annotated[list[str], Field(min_length=1), BeforeValidator(lambda v: [v] if isinstance(v, str) else v)]


class SampleSettings(Section):
    prompts: Prompts = [""]
    """The texts to continue. An empty one starts a document."""
    freq: PositiveInt = 100
    """Sample every this many steps, and after the last."""
    max_new_tokens: PositiveInt = 64
    """The most tokens to add to each prompt."""
    temperature: NonNegativeFloat = 0.8
    """0 always takes the likeliest token."""
    top_k: NonNegativeInt = 0
    """Keep this many of the likeliest tokens; 0 keeps all."""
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
    def __init__(self, settings: SampleSettings) -> None:
        self.settings = settings

    def after_step(self, trainer: TrainState, result: StepResult) -> None:
        settings = self.settings
        if trainer.step % settings.freq == 0 or trainer.step == trainer.config.training.steps:
            with trainer.stopwatch("validation"):  # Which does not count against the speed.
                sampling = Sampling(settings.temperature, settings.top_k, settings.top_p)
                texts = sample(trainer, settings.prompts, settings.max_new_tokens, sampling)
            if trainer.parallel_dims.rank == 0:
                for number, (prompt, text) in enumerate(zip(settings.prompts, texts, strict=True), 1):
                    log_text(trainer, f"sample {number}", prompt + text)
