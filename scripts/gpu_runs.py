"""The runs that are timed on a real GPU and counted on the null one: their shapes, and each trainer that takes them."""

import itertools
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchtitan_like import Callback, JobConfig, Trainer, engine, load_config
from torchtitan_like.callback import TrainState
from torchtitan_like.engine.model_args import given_args

Settings = dict[str, Any]
BetweenSteps = Callable[[], bool]
"""Called before each step. Once it returns False, the run ends soon."""
END_OF_DOCUMENT, MEAN_DOCUMENT = 256, 1000


def shape(name: str, flavor: str, seq_len: int, rows: int, passes: int = 4, **model_args: Any) -> Settings:
    settings: Settings = {"model.name": name, "model.flavor": flavor, "training.seq_len": seq_len}
    settings |= {"training.local_batch_size": rows, "training.global_batch_size": passes * rows}
    return settings | {f"model.args.{key}": value for key, value in model_args.items()}


SHAPES = {
    "1B": shape("llama3", "1B", 2048, 4),
    "experts": shape("qwen3", "30B-A3B", 4096, 2, n_layers=3),
    "packed": shape("llama3", "1B", 8192, 1) | {"data.document_masking": True},
    "hybrid": shape("qwen3_next", "80B-A3B", 4096, 2, n_layers=4, n_experts=64),
    "1.7B": shape("qwen3", "1.7B", 4096, 2),
}


def with_flavor_saved(settings: Mapping[str, Any], folder: Path) -> Settings:
    """For `transformers`, a `model.flavor` that is a table becomes a folder with that config.json."""
    if not isinstance(flavor := settings.get("model.flavor"), dict):
        return dict(settings)
    (folder / "config.json").write_text(json.dumps(flavor), encoding="utf-8")
    return {**settings, "model.flavor": str(folder)}


def config_for(settings: Mapping[str, Any], folder: Path, base: str | None = None, device: str = "cuda") -> JobConfig:
    """A long compiled run on made-up tokens, which saves nothing. `base` is a config's name or file."""
    tokens, settings = folder / "tokens.npy", with_flavor_saved(settings, folder)
    own: Settings = {"job.dump_folder": str(folder / "run"), "job.sample_tokens": None, "model.tokenizer": None}
    own |= {"training.dataset": None, "training.dataset_path": None, "training.device": device}
    own |= {"data.sources": [{"path": str(tokens), "eos_id": END_OF_DOCUMENT}]}
    own |= {"training.tokens": None, "training.steps": 1000, "lr_scheduler.warmup_steps": 500, "validation": None}
    own |= {"compile.enable": True, "checkpoint.enable": False, "metrics.enable_tensorboard": False}
    config = load_config(base or {}, own | settings)
    vocabulary = given_args(engine.find_spec(config), config).vocab_size or END_OF_DOCUMENT + 1
    np.save(tokens, _made_up_tokens(vocabulary))
    return load_config(base or {}, own | {"model.args.vocab_size": vocabulary} | settings)


def model_args_of(config: JobConfig) -> Any:
    return engine.resolve_model_args(engine.find_spec(config), config, None)


def _made_up_tokens(vocabulary: int, count: int = 2**22) -> np.ndarray:
    """As in text, the nth commonest token has a share near 1/n. That decides how evenly experts are loaded."""
    generator = np.random.default_rng(0)
    tokens = (vocabulary ** generator.random(count)).astype(np.int32) - 1
    tokens[generator.random(count) < 1 / MEAN_DOCUMENT] = END_OF_DOCUMENT
    return tokens


def mean_keys_seen(seq_len: int) -> float:
    """By a query that stays within its document, in sequences of the made-up tokens."""
    return float(np.cumsum((1 - 1 / MEAN_DOCUMENT) ** np.arange(seq_len)).mean())


class _Between(Callback):
    def __init__(self, between: BetweenSteps) -> None:
        self.between = between

    def before_step(self, trainer: TrainState) -> None:
        if not self.between():
            trainer.stop_reason = "it has been measured"


def run_ours(config: JobConfig, between: BetweenSteps) -> None:
    Trainer(config, [_Between(between)]).train()


def _batches(config: JobConfig) -> Iterator[tuple[dict[str, torch.Tensor], torch.Tensor]]:
    training = config.training
    tokens = torch.from_numpy(np.load(config.data.sources[0].path)).long()
    size = training.local_batch_size * (training.seq_len + 1)
    for batch in itertools.cycle(tokens.split(size)[:-1]):
        rows = batch.view(training.local_batch_size, -1)
        yield {"input": rows[:, :-1].contiguous()}, rows[:, 1:].contiguous()


def run_transformers(config: JobConfig, between: BetweenSteps) -> None:
    """The same model, compiled, with float32 weights under autocast, as `transformers.Trainer` runs them."""
    from transformers import AutoConfig, AutoModelForCausalLM

    run, training, batches = engine.resolve(config, 1), config.training, _batches(config)
    device = torch.device(training.device)
    theirs = AutoConfig.for_model(**run.spec.state_dict_adapter(run.model_args).hf_config() | {"use_cache": False})
    with device:
        model = AutoModelForCausalLM.from_config(theirs, dtype=torch.float32).train()
    forward = torch.compile(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    passes = training.batch_size_at(1) // training.local_batch_size
    while between():
        for inputs, _ in itertools.islice(batches, passes):
            tokens = inputs["input"].to(device, non_blocking=True)
            with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
                loss = forward(input_ids=tokens, labels=tokens).loss
            (loss / passes).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def run_torchtitan(config: JobConfig, between: BetweenSteps) -> None:
    """torchtitan 0.2.2's own `Trainer` on one GPU, compiled and without recomputation, for Llama 3 and Qwen3."""
    from torchtitan.config import ConfigManager
    from torchtitan.protocols.train_spec import get_train_spec, register_train_spec
    from torchtitan.train import Trainer as TheirTrainer

    spec = get_train_spec(config.model.name)
    flavors = {"same": _their_model_args(config, spec.model_args)}
    loader = {"build_tokenizer_fn": None, "build_dataloader_fn": lambda **_: _batches(config)}
    register_train_spec("same", replace(spec, model_args=flavors, state_dict_adapter=None, **loader))

    training = config.training
    flags = {"model.name": "same", "model.flavor": "same", "model.hf_assets_path": config.job.dump_folder}
    flags |= {"job.dump_folder": config.job.dump_folder, "comm.mode": "fake_backend"}
    flags |= {"training.seq_len": training.seq_len, "training.local_batch_size": training.local_batch_size}
    flags |= {"training.global_batch_size": training.batch_size_at(1), "activation_checkpoint.mode": "none"}
    flags |= {"training.steps": training.steps, "lr_scheduler.warmup_steps": 500, "optimizer.lr": config.optimizer.lr}
    os.makedirs(config.job.dump_folder, exist_ok=True)
    os.environ.update(NGPU="1", LOCAL_RANK="0")
    arguments = [f"--{key}={value}" for key, value in flags.items()]
    trainer = TheirTrainer(ConfigManager().parse_args([*arguments, "--compile.enable"]))
    batches = trainer.batch_generator(trainer.dataloader)
    while between():
        trainer.step += 1
        trainer.train_step(batches)


def _their_model_args(config: JobConfig, flavors: Mapping[str, Any]) -> Any:
    ours = model_args_of(config)
    sizes = {name: getattr(ours, name) for name in ("dim", "n_layers", "n_heads", "n_kv_heads", "vocab_size")}
    if config.model.name == "llama3":  # It cannot tie embeddings, and rounds the hidden width up to `multiple_of`.
        return replace(flavors["8B"], **sizes, multiple_of=ours.ffn_dim, ffn_dim_multiplier=0.01)
    return replace(flavors[config.model.flavor], **sizes)


TRAINERS = {"ours": run_ours, "torchtitan": run_torchtitan, "transformers": run_transformers}
