"""Hugging Face models and trained runs for the tests of this folder."""

import json

import torch
import transformers
from safetensors.torch import load_file

from tests.tiny import tiny_config
from torchtitan_like import Trainer
from torchtitan_like.data import load_tokenizer

SCALING = {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ROPE = {**SCALING, "original_max_position_embeddings": 16, "rope_theta": 100.0}


def save_random_llama(folder, dtype=torch.float32, **changes):
    """Every weight is random, norms included, and the files are several shards."""
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 40, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"num_hidden_layers": 2, "head_dim": 12, "vocab_size": 261, "rope_parameters": dict(ROPE)}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**shape | changes, eos_token_id=256))
    for parameter in model.parameters():
        parameter.data = torch.normal(float(parameter.ndim == 1), 0.3, parameter.shape).to(dtype)
    if (model.config.pad_token_id or 0) < 0:  # transformers 5.17 refuses to save that for generation.
        model.generation_config.pad_token_id = None
    model.save_pretrained(folder, max_shard_size="30KB")
    load_tokenizer("bytes").save(folder)
    return model.float().eval()


def importing(folder, source, overrides=None, run="run"):
    """The config of a run that imports `source`, with a learning rate too small to change any weight."""
    start = {"checkpoint.initial_load_path": str(source), "checkpoint.initial_load_in_hf": True}
    settings = {"model.args": None, "training.steps": 1, "optimizer.lr": 1e-30}
    return tiny_config(folder, settings | start | (overrides or {}), run)


def train(config):
    """The run's folder, and the model as the trainer had it at the end."""
    trainer = Trainer(config)
    trainer.train()
    return config.job.dump_folder, trainer.model_parts[0].eval()


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
