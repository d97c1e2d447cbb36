"""Writing a Llama 3 or Qwen3 model as one GGUF file, for llama.cpp. This module needs the `gguf` extra."""

import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import gguf
import torch
from tokenizers import Regex, pre_tokenizers
from torch import Tensor

from torchtitan_like.console import notice
from torchtitan_like.data.encoding.bpe import LLAMA3_PATTERN
from torchtitan_like.data.encoding.chat import ChatEncoder
from torchtitan_like.data.encoding.library import PROBES
from torchtitan_like.data.encoding.tokenizer import HuggingFaceTokenizer, RankedTokenizer, templates_of, token_ids
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.matching import Parts
from torchtitan_like.hub.names import CONFIG, GENERATION_CONFIG
from torchtitan_like.model.args import override
from torchtitan_like.nn import Llama3Scaling, YarnScaling
from torchtitan_like.runtime.store import Location
from torchtitan_like.tools.export import empty_folder, has_transformers_class, plan_model
from torchtitan_like.train_spec import get_train_spec

_FAMILIES = {"llama": ("llama3", "llama"), "qwen3": ("qwen3", "qwen3"), "qwen3_moe": ("qwen3", "qwen3moe")}
"""For each `model_type`, our spec that reads its config.json, and llama.cpp's architecture."""
_TYPES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}
_EXPERT = re.compile(r"(?<=\.experts)\.\d+")

_GPT2 = pre_tokenizers.ByteLevel(add_prefix_space=False)
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def _split_by(pattern: str) -> Any:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])


_SPLITTERS = {
    "smaug-bpe": _split_by(LLAMA3_PATTERN),  # Llama 3's split, which here always goes through the merges.
    "qwen2": _split_by(LLAMA3_PATTERN.replace("{1,3}", "")),
    "gpt-2": _GPT2,
    "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), _GPT2]),
    "gpt-4o": _split_by(_O200K),
}
"""A GGUF file cannot hold how a tokenizer splits text. It names one of the ways that llama.cpp has."""


def new_file(place: str) -> Location:
    """A name that ends in .gguf is the file's, and any other that of a new folder for it."""
    if not place.lower().endswith(".gguf"):
        return empty_folder(place) / "model.gguf"
    if (file := Location.at(place)).size() is not None or file.names():
        raise ConfigError(f"{file} exists, and export overwrites nothing; choose another name, or remove it")
    return file


class GgufExport:
    """Making it refuses what llama.cpp would compute otherwise than we do."""

    def __init__(self, trained: TrainedModel, dtype: str | None) -> None:
        if not has_transformers_class(trained):
            raise ConfigError(
                f"llama.cpp cannot run this {trained.config.model.name} model, which needs its own Python code. "
                "Without --gguf, the export loads in transformers; for llama.cpp, train a standard llama3 or qwen3"
            )
        self.dtype, self.source = dtype or "float32", plan_model(trained, "float32")
        config = json.loads(self.source.files[CONFIG])
        if config["model_type"] not in _FAMILIES:
            raise ConfigError(
                f"--gguf writes Llama 3 and Qwen3 models, and this one's type is {config['model_type']}; leave the "
                "option out, and try llama.cpp's convert_hf_to_gguf.py on that export"
            )
        family, self.architecture = _FAMILIES[config["model_type"]]
        spec: Any = get_train_spec(family)
        try:
            self.args = override(next(iter(spec.model_args.values())), spec.state_dict_adapter.args_from_hf(config), "")
            self.args.complete()
        except ValueError as error:
            raise ConfigError(f"--gguf: {error}") from None
        self.writer = gguf.GGUFWriter(None, self.architecture)
        self._describe_model(config.get("max_position_embeddings") or trained.config.training.seq_len)
        stops = json.loads(self.source.files[GENERATION_CONFIG]).get("eos_token_id")
        _describe_tokenizer(self.writer, trained.tokenizer, self.args.vocab_size, stops)
        key = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == self.architecture)
        self.names = gguf.get_tensor_name_map(key, self.args.n_layers)
        for name, tensor in self._tensors(self.source.planned.__getitem__):
            kind = gguf.GGMLQuantizationType[_TYPES[str(tensor.dtype).removeprefix("torch.")]]
            self.writer.add_tensor_info(name, tensor.shape, None, tensor.nbytes, kind)  # type: ignore[arg-type]

    def _describe_model(self, context: int) -> None:
        writer, args = self.writer, self.args
        writer.add_file_type(
            gguf.LlamaFileType["ALL_F32" if self.dtype == "float32" else f"MOSTLY_{_TYPES[self.dtype]}"]
        )
        writer.add_vocab_size(args.vocab_size)
        writer.add_context_length(context)
        writer.add_embedding_length(args.dim)
        writer.add_block_count(args.n_layers)
        writer.add_feed_forward_length(args.ffn_dim)
        writer.add_head_count(args.n_heads)
        writer.add_head_count_kv(args.n_kv_heads)
        writer.add_key_length(args.head_dim)
        writer.add_value_length(args.head_dim)
        writer.add_layer_norm_rms_eps(args.norm_eps)
        writer.add_rope_dimension_count(args.head_dim)
        writer.add_rope_freq_base(args.rope_theta)
        if self.architecture == "qwen3moe":
            if not args.normalise_top_k:
                raise ConfigError("--gguf: llama.cpp always normalises the weights of a token's experts; this does not")
            writer.add_expert_count(args.n_experts)
            writer.add_expert_used_count(args.top_k)
            writer.add_expert_feed_forward_length(args.expert_dim)
        if isinstance(yarn := args.rope_scaling, YarnScaling):
            if replace(yarn, mscale=0.0) != YarnScaling(yarn.factor, yarn.original_max_position_embeddings):
                raise ConfigError("--gguf: llama.cpp has this model's YaRN only with the default betas and scales")
            writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
            writer.add_rope_scaling_factor(yarn.factor)
            writer.add_rope_scaling_orig_ctx_len(yarn.original_max_position_embeddings)

    def _tensors(self, read: Any) -> Iterator[tuple[str, Tensor]]:
        """By llama.cpp's names. `read` gives the parts of one of our weights, with or without values."""
        if isinstance(scaling := self.args.rope_scaling, Llama3Scaling):
            frequencies = self.args.rope_theta ** -(torch.arange(0, self.args.head_dim, 2) / self.args.head_dim)
            yield "rope_freqs.weight", frequencies / scaling(frequencies)
        for leader in (leader for leader in self.source.planned if leader not in self.source.carried):
            for theirs, tensor in _with_stacked_experts(read(leader)).items():
                if (name := self.names.get_name(theirs, try_suffixes=(".weight",))) is None:
                    raise ConfigError(f"--gguf: llama.cpp has no place for the tensor {theirs}")
                if self.architecture == "llama" and name.endswith((".attn_q.weight", ".attn_k.weight")):
                    tensor = tensor.unflatten(0, (-1, 2, self.args.head_dim // 2)).transpose(1, 2).flatten(0, 2)
                is_narrowed = tensor.ndim > 1 and "ffn_gate_inp" not in name  # llama.cpp wants the rest in float32.
                narrow = tensor.to(getattr(torch, self.dtype) if is_narrowed else torch.float32)
                if not narrow.is_meta and narrow.isinf().any():
                    raise ConfigError(
                        f"--dtype {self.dtype} cannot hold the values of {theirs}; use bfloat16 or float32"
                    )
                yield name, narrow

    def write(self, file: Location) -> None:
        """One weight is in memory at a time, and the file appears only when it is whole."""
        try:
            if file.is_local:
                file.parent.make_folder()
            with tempfile.TemporaryDirectory(dir=file.parent.path or "." if file.is_local else None) as folder:
                self.writer.write_header_to_file(draft := Path(folder, "draft"))
                self.writer.write_kv_data_to_file()
                self.writer.write_ti_data_to_file()
                for _, tensor in self._tensors(self.source.read):
                    self.writer.write_tensor_data(tensor.contiguous().view(torch.uint8).numpy())
                self.writer.close()
                if file.is_local:
                    draft.replace(file.path)
                    return
                with draft.open("rb") as source, file.writing() as target:
                    shutil.copyfileobj(source, target, 2**24)
        except OSError as error:
            raise ConfigError(f"cannot write {file}: {error.strerror or error}") from None


def _with_stacked_experts(parts: Parts) -> Parts:
    stacks: dict[str, list[str]] = {}
    for name in sorted(parts, key=lambda name: (len(name), name)):
        stacks.setdefault(_EXPERT.sub("", name), []).append(name)
    return {
        key: parts[key] if key in parts else torch.stack([parts[n] for n in names]) for key, names in stacks.items()
    }


def _describe_tokenizer(writer: Any, tokenizer: Any, vocab_size: int, stops: Any) -> None:
    tokenizer = tokenizer.converted() if isinstance(tokenizer, RankedTokenizer) else tokenizer
    splitter, merges = _splitter_and_merges(tokenizer)
    ids, stops = token_ids(tokenizer), stops if isinstance(stops, list) else [stops]
    stops = [id for id in dict.fromkeys([*tokenizer.stop_ids, *stops]) if id not in (None, ids["eos"])]
    tokens, types = [f"[PAD{id}]" for id in range(vocab_size)], [gguf.TokenType.UNUSED] * vocab_size
    for token, id in tokenizer.backend.get_vocab().items():
        tokens[id], types[id] = token, gguf.TokenType.NORMAL
    for id, added in tokenizer.backend.get_added_tokens_decoder().items():
        types[id] = gguf.TokenType.CONTROL if added.special or id in stops else gguf.TokenType.USER_DEFINED
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(splitter)
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    writer.add_token_merges(merges or ["<no> <merges>"])  # It refuses a file without any.
    writer.add_bos_token_id(tokenizer.start_ids[0] if tokenizer.start_ids else ids["bos"])
    writer.add_eos_token_id(ids["eos"])
    for add, id in zip((writer.add_eot_token_id, writer.add_eom_token_id), stops, strict=False):
        add(id)
    if stops[2:]:
        notice(f"A GGUF file names three stop tokens, so give the server {tokenizer.decode(stops[2:])} as `stop`.")
    if ids["pad"] is not None:
        writer.add_pad_token_id(ids["pad"])
    adds_bos = bool(tokenizer.start_ids)
    if templates := templates_of(tokenizer.settings):
        writer.add_chat_template([{"name": name, "template": template} for name, template in templates.items()])
        if adds_bos and ChatEncoder(tokenizer).prompt("Hi")[:1] != tokenizer.start_ids:
            adds_bos = False
            notice("The chat template writes no BOS, so llama.cpp is told to add none; spell it out in plain prompts.")
    writer.add_add_bos_token(adds_bos)
    writer.add_add_eos_token(False)


def _splitter_and_merges(tokenizer: Any) -> tuple[str, list[str]]:
    """llama.cpp's name for the way in which the tokenizer splits text, found by trying each."""
    table = json.loads(tokenizer.backend.to_str()) if isinstance(tokenizer, HuggingFaceTokenizer) else {"model": {}}
    is_plain = table["model"].get("type") == "BPE" and "ByteLevel" in str(table["decoder"])
    normalizer = is_plain and tokenizer.backend.normalizer
    if is_plain and len(tokenizer.start_ids) < 2 and (not normalizer or normalizer.normalize_str(" Aﬁé") == " Aﬁé"):
        merges, text = [" ".join(pair) for pair in table["model"]["merges"]], "".join(PROBES)
        pieces = tokenizer.backend.pre_tokenizer.pre_tokenize_str(text)
        for name, splitter in _SPLITTERS.items():
            if not merges or splitter.pre_tokenize_str(text) == pieces:
                return "llama-bpe" if name == "smaug-bpe" and table["model"]["ignore_merges"] else name, merges
    raise ConfigError(
        "--gguf needs a byte-level BPE that splits text as those of Llama 3, Qwen, GPT-2, SmolLM or GPT-4o do; leave "
        "the option out, and try llama.cpp's convert_hf_to_gguf.py on that export"
    )
