"""A plain PyTorch model in the interface of `transformers`. This file is only ever run as part of an export."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutput, MaskedLMOutput
from transformers.utils import ModelOutput

from torchtitan_like.model.init import fill_buffers, initialise
from torchtitan_like.nn.images import Images


def restored(kind: Any, /, **fields: Any) -> Any:
    """Args as they were in training, whatever their constructor would make of them."""
    args = kind.__new__(kind)
    for name, value in fields.items():
        object.__setattr__(args, name, value)
    return args


class ExportedConfig(PretrainedConfig):
    model_type = "torchtitan_like"


@dataclass
class ExportedOutput(ModelOutput):
    last_hidden_state: Tensor | None = None
    """The input of the layer that gives the logits."""
    logits: Tensor | None = None


class Exported(PreTrainedModel):
    build: Callable[[dict[str, Any]], nn.Module]
    base_model_prefix = ""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.model = self.build(config.model_args)
        self._tied_weights_keys = {f"model.{name}": f"model.{first}" for name, first in config.tied_weights.items()}
        self._keys_to_ignore_on_load_missing = [f"^model.{name}$" for name in config.skipped_weights]
        self.post_init()
        if not next(self.parameters()).is_meta:
            self._draw(but=set())

    @classmethod
    def from_pretrained(cls, *args: Any, **options: Any) -> Any:
        loaded = super().from_pretrained(*args, **options)
        wrapper = loaded[0] if isinstance(loaded, tuple) else loaded
        wrapper._draw(but=set(wrapper.model.state_dict()) - set(wrapper.config.skipped_weights))
        return loaded

    def _init_weights(self, module: nn.Module) -> None:
        """`_draw` does this, with the model's own `init_weights`."""

    def _draw(self, but: set[str]) -> None:
        """Give parameters and buffers the values that they had at the start of training."""
        config, cpu = self.config, torch.device("cpu")
        with torch.device("meta"):
            blueprint = self.build(config.model_args)
        fill_buffers(blueprint, lambda: self.build(config.model_args), config.seed, cpu)
        for name, buffer in blueprint.named_buffers(remove_duplicate=False):
            owner, _, attribute = name.rpartition(".")
            module = self.model.get_submodule(owner)
            if name not in but:
                setattr(module, attribute, buffer.to(self.device, copy=True))
        initialise([self.model], blueprint, config.seed, cpu, skip=but)

    def get_input_embeddings(self) -> nn.Module | None:
        return next((module for module in self.modules() if isinstance(module, nn.Embedding)), None)

    def _without_padding(self, run: Callable[[Tensor], Tensor], tokens: Tensor, mask: Any, options: Any) -> Tensor:
        """The model knows no attention mask, so padded rows go through it one at a time."""
        for name in ("inputs_embeds", "position_ids", "past_key_values", "output_attentions", "output_hidden_states"):
            if options.get(name) is not None and options[name] is not False:
                raise ValueError(f"{type(self).__name__} does not support {name}")
        if mask is None or mask.all():
            return run(tokens)
        kept = torch.cat([run(row[None, keep])[0] for row, keep in zip(tokens, mask.bool(), strict=True)])
        return kept.new_zeros(*tokens.shape, kept.shape[-1]).index_put((mask.bool(),), kept)


class ExportedModel(Exported):
    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None, **options: Any) -> ExportedOutput:
        if self.config.output_layer is None:
            return ExportedOutput(logits=self._without_padding(self.model, input_ids, attention_mask, options))
        layer = self.model.get_submodule(self.config.output_layer)
        hidden: list[Tensor] = []

        def both(tokens: Tensor) -> Tensor:
            logits = self.model(tokens)
            return torch.cat([hidden.pop(), logits], dim=-1)

        with layer.register_forward_pre_hook(lambda _, inputs: hidden.append(inputs[0])):
            joined = self._without_padding(both, input_ids, attention_mask, options)
        return ExportedOutput(joined[..., : layer.in_features], joined[..., layer.in_features :])


class ExportedForMaskedLM(Exported):
    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **options: Any
    ) -> MaskedLMOutput:
        logits = self._without_padding(self.model, input_ids, attention_mask, options)
        loss = None if labels is None else F.cross_entropy(logits.float().transpose(1, 2), labels)
        return MaskedLMOutput(loss=loss, logits=logits)


class ExportedForCausalLM(Exported, GenerationMixin):
    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **options: Any
    ) -> CausalLMOutput:
        logits = self._without_padding(self.model, input_ids, attention_mask, options)
        loss = None if labels is None else F.cross_entropy(logits[:, :-1].float().transpose(1, 2), labels[:, 1:])
        return CausalLMOutput(loss=loss, logits=logits)

    def prepare_inputs_for_generation(self, input_ids: Tensor, attention_mask: Any = None, **_: Any) -> dict[str, Any]:
        """There is no KV cache, so every step gets all of the tokens."""
        return {"input_ids": input_ids, "attention_mask": attention_mask}

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False


class ExportedWithImages(ExportedForCausalLM):
    """`images` has a dict of tensors for each row. Any further input for each token is passed by its name."""

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        images: Any = None,
        **options: Any,
    ) -> CausalLMOutput:
        by_token = {name: x for name, x in options.items() if isinstance(x, Tensor)}
        if "pixel_values" in by_token:
            raise ValueError('give each row its own images, as in images=[{"pixel_values": pixels}]')
        if images is None:
            return super().forward(input_ids, attention_mask, labels, **options)
        if attention_mask is not None and (attention_mask.long().diff() > 0).any():
            raise ValueError("rows with images must be padded at their end")
        by_token = {name: F.pad(x, (0, input_ids.shape[1] - x.shape[1])) for name, x in by_token.items()}
        run = partial(self.model, images=Images(images).to(input_ids.device), **by_token)
        logits = self._without_padding(run, input_ids, None, options)
        loss = None if labels is None else F.cross_entropy(logits[:, :-1].float().transpose(1, 2), labels[:, 1:])
        return CausalLMOutput(loss=loss, logits=logits)

    def prepare_inputs_for_generation(self, input_ids: Tensor, attention_mask: Any = None, **kwargs: Any) -> Any:
        given = {name: x for name, x in kwargs.items() if name == "images" or isinstance(x, Tensor)}
        given.pop("position_ids", None)
        return {"input_ids": input_ids, "attention_mask": attention_mask, **given}

    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> None:
        """Only the model knows the names of its inputs."""
