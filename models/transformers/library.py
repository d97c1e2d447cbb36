"""From the table of a config.json to the objects of `transformers`, with none but the library's own code."""

import copy
import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.overrides import TorchFunctionMode

from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.names import text_part
from torchtitan_like.model.adapter import earlier_rope_keys

# These say where a file came from, or choose code and kernels to fetch. None of them describes the model.
_LEFT_OUT = {"auto_map", "custom_pipelines", "configuration_files", "architectures", "transformers_version"}
_LEFT_OUT |= {"dtype", "torch_dtype", "attn_implementation", "experts_implementation", "gradient_checkpointing"}
_LEFT_OUT |= {"return_dict", "output_attentions", "output_hidden_states", "quantization_config", "image_examples"}

_DRAWS = (nn.init.normal_, nn.init.kaiming_uniform_, torch.Tensor.normal_)

EXAMPLES, READS_IMAGES = "image_examples", "reads_images"
"""Two keys of `[model.args]` that are ours. A model whose args have examples is built with its image encoder."""

ROPE_KEYS = {"rope_theta", "rope_scaling", "partial_rotary_factor", "rotary_pct", "rotary_emb_base"}
ROPE_KEYS |= {"rope_local_base_freq", "global_rope_theta", "local_rope_theta"}
"""What transformers 4 has in the place of `rope_parameters`."""


def cleaned(table: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: cleaned(value) if isinstance(value, dict) and str(key).endswith("config") else value
        for key, value in table.items()
        if key not in _LEFT_OUT and not str(key).startswith(("_name", "_attn_", "_experts_", "_commit"))
    }


def for_both_versions(table: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """With the keys that transformers 4 reads in the place of newer ones, where they change nothing here.

    `given` is the user's table of the same model, whose own spellings come first.
    """
    table = copy.deepcopy(table)
    inner = text_part(table)
    if not isinstance(rope := inner.get("rope_parameters"), dict):
        return table
    full, sliding = rope.get("full_attention") or rope, rope.get("sliding_attention") or {}
    keys = earlier_rope_keys({"rope_parameters": full})
    keys |= {"rotary_emb_base": keys.get("rope_theta"), "rotary_pct": keys.get("partial_rotary_factor")}
    keys |= {"global_rope_theta": keys.get("rope_theta"), "num_experts": inner.get("num_local_experts")}
    keys |= dict.fromkeys(("rope_local_base_freq", "local_rope_theta"), sliding.get("rope_theta"))
    scalings = [text_part(dict(given)).get("rope_scaling"), keys.pop("rope_scaling", None)]
    if full.get("rope_type") == "longrope":  # Phi-3 took no other fields.
        scalings.insert(1, {"type": "longrope"} | {key: full.get(key) for key in ("short_factor", "long_factor")})
    meaning = _meaning(table)
    for key, value in [*keys.items(), *(("rope_scaling", scaling) for scaling in scalings)]:
        if value is not None and inner.get(key) is None:
            inner[key] = value
            if _meaning(table) != meaning:
                del inner[key]
    return table


def _meaning(table: Mapping[str, Any]) -> Any:
    """Where a config repeats a field of `rope_parameters` or names its type twice, nothing changes."""
    with suppress(ConfigError):
        config = read_config(json.dumps(cleaned(table))).to_dict()
        rope = text_part(config).get("rope_parameters") or {}
        for key in ("partial_rotary_factor", "rope_theta"):
            if rope.get(key, 1.0) != 1.0 and text_part(config).get(key) in (None, rope[key]):
                text_part(config).pop(key, None)
        rope.pop("type", None)
        return config
    return None


def check_type(table: Mapping[str, Any]) -> None:
    kind = table.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        raise ConfigError(
            f"model_type = {json.dumps(kind):.80} is not in transformers {transformers.__version__}, and code in a "
            "model's folder is never run; upgrade transformers, or write a spec (docs/extending.md)"
        )
    if transformers.CONFIG_MAPPING[kind] not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not is_image_text(kind):
        raise ConfigError(f"model_type = {json.dumps(kind)} has no causal language model in transformers")
    quantised = table.get("quantization_config")
    if quantised and not (isinstance(quantised, dict) and quantised.get("quant_method") == "mxfp4"):  # It is decoded.
        raise ConfigError("quantization_config is set, and quantised weights cannot be trained; take the plain model")


def is_image_text(kind: str) -> bool:
    return transformers.CONFIG_MAPPING[kind] in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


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
    vars(config).pop(EXAMPLES, None)
    return config


def dropout_rates(config: Any) -> Iterator[tuple[Any, str]]:
    """Each config within this one, with the name of a rate that is not 0."""
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            yield from dropout_rates(value)
        elif "drop" in name and isinstance(value, float) and 0 < value < 1:
            yield config, name


class _LargeOnMeta(TorchFunctionMode):
    """A stack of experts can be larger than the memory, and no caller wants its values from the constructor."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DRAWS and (weight := args[0] if args else kwargs["tensor"]).is_meta:
            return weight  # torch would work the draw out in Python.
        if func in (torch.empty, torch.zeros, torch.ones, torch.randn):
            blank = func(*args, **kwargs | {"device": "meta"})
            if blank.numel() > 2**26:
                return blank
        return func(*args, **kwargs)


def build(text: str, active_rates: tuple[str, ...] = (), dtype: torch.dtype = torch.float32) -> nn.Module:
    """The library's model for a config.json, with no dropout but that of `active_rates`."""
    config = read_config(text)
    for owner, name in dropout_rates(config):
        if name not in active_rates:
            setattr(owner, name, 0.0)
    is_text = EXAMPLES not in json.loads(text) and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if not is_text and config.is_encoder_decoder:
        raise ConfigError(f"{config.model_type} is an encoder and a decoder, and only causal models can be trained")
    classes = transformers.AutoModelForCausalLM if is_text else transformers.AutoModelForImageTextToText
    with refusing(f"transformers cannot build this {config.model_type}"), _LargeOnMeta():
        model = classes.from_config(config, dtype=dtype, trust_remote_code=False)
    return model


def as_plain_linears(model: nn.Module) -> list[str]:
    """Turn GPT-2's `Conv1D`, a linear that is stored transposed, into what LoRA and tensor parallel know."""
    turned = []
    for name, module in list(model.named_modules()):
        if type(module) is transformers.pytorch_utils.Conv1D:
            model.set_submodule(name, nn.Linear(len(module.weight), module.nf, device="meta"))
            turned.append(f"{name}.weight")
        elif type(module) is nn.Linear:
            module.out_features = len(module.weight)  # Tying a head to a vocabulary of another size leaves it stale.
    return turned


def set_implementation(model: nn.Module, kind: str, name: str) -> None:
    """`kind` is `attn` or `experts`. Parts of a model may have their own copy of the config."""
    for part in model.modules():
        if isinstance(part, transformers.PreTrainedModel):
            setattr(part.config, f"_{kind}_implementation", name)
