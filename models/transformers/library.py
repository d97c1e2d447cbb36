"""From the table of a config.json to the objects of `transformers`, with none but the library's own code."""

import copy
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from torchtitan_like.errors import ConfigError

# These say where a file came from, or choose code and kernels to fetch. None of them describes the model.
_LEFT_OUT = {"auto_map", "custom_pipelines", "configuration_files", "architectures", "transformers_version"}
_LEFT_OUT |= {"dtype", "torch_dtype", "attn_implementation", "experts_implementation", "gradient_checkpointing"}
_LEFT_OUT |= {"return_dict", "output_attentions", "output_hidden_states"}


def cleaned(table: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: cleaned(value) if isinstance(value, dict) and key.endswith("config") else value
        for key, value in table.items()
        if key not in _LEFT_OUT and not key.startswith(("_name", "_attn_", "_experts_", "_commit"))
    }


def check_type(table: Mapping[str, Any]) -> None:
    kind = table.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ConfigError(
            f"model_type = {json.dumps(kind):.80} is not in transformers {transformers.__version__}, and code in a "
            "model's folder is never run; upgrade transformers, or write a spec (docs/extending.md)"
        )
    if transformers.CONFIG_MAPPING[kind] not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise ConfigError(f"model_type = {json.dumps(kind)} has no causal language model in transformers")
    if table.get("quantization_config"):
        raise ConfigError("quantization_config is set, and quantised weights cannot be trained; take the plain model")


@contextmanager
def refusing(what: str) -> Iterator[None]:
    """The library's errors become ours, and its advice, which is for those who call it themselves, is held back."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:
        raise ConfigError(f"{what}: {type(error).__name__}: {' '.join(str(error).split()):.300}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def read_config(text: str) -> Any:
    """A new object each time, since building a model changes it."""
    return copy.deepcopy(_read_config(text))


@lru_cache(maxsize=64)
def _read_config(text: str) -> Any:
    """Through a file, since only that way does the library mend the spellings of its earlier versions."""
    with tempfile.TemporaryDirectory() as folder, refusing("transformers refuses these settings"):
        Path(folder, "config.json").write_text(text, encoding="utf-8")
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""
    return config


def dropout_rates(config: Any) -> Iterator[tuple[Any, str]]:
    """Each config within this one, with the name of a rate that is not 0."""
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            yield from dropout_rates(value)
        elif "drop" in name and isinstance(value, float) and 0 < value < 1:
            yield config, name


def build(text: str, active_rates: tuple[str, ...] = ()) -> nn.Module:
    """The library's model for a config.json, in float32, with no dropout but that of `active_rates`."""
    config = read_config(text)
    for owner, name in dropout_rates(config):
        if name not in active_rates:
            setattr(owner, name, 0.0)
    with refusing(f"transformers cannot build this {config.model_type}"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)
    return model


def as_plain_linears(model: nn.Module) -> list[str]:
    """Turn GPT-2's `Conv1D`, a linear that is stored transposed, into what LoRA and tensor parallel know."""
    turned = []
    for name, module in list(model.named_modules()):
        if type(module) is transformers.pytorch_utils.Conv1D:
            model.set_submodule(name, nn.Linear(len(module.weight), module.nf, device="meta"))
            turned.append(f"{name}.weight")
    return turned


def set_implementation(model: nn.Module, kind: str, name: str) -> None:
    """`kind` is `attn` or `experts`. Parts of a model may have their own copy of the config."""
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            setattr(part.config, f"_{kind}_implementation", name)
