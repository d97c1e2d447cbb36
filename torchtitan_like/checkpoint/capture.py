"""A trainer's state as a checkpoint holds it: named tensors, and a record of the rest."""

import dataclasses
import hashlib
import json
from typing import Any

import torch
from torch import Tensor

from torchtitan_like.callback import TrainState
from torchtitan_like.checkpoint import keys
from torchtitan_like.checkpoint.codec import encode
from torchtitan_like.checkpoint.manifest import SavedState
from torchtitan_like.checkpoint.stored_run import stored_run_of
from torchtitan_like.config import to_dict
from torchtitan_like.errors import ConfigError
from torchtitan_like.model.names import named_weights
from torchtitan_like.redact import redact

_PROBE = "The quick brown fox, 1234567890; déjà vu\n\tdef main(): return 'Ω 語'"


def capture(trainer: TrainState, weights_only: bool = False) -> tuple[dict[str, Tensor], SavedState]:
    """Return the trainer's live tensors by key, and a copy of all its other state."""
    tensors = weight_tensors(trainer)
    run = SavedState(
        step=trainer.step,
        tokens=trainer.tokens,
        config=redact(to_dict(trainer.stored_config)),
        record=stored_run_of(trainer.stored_config).record.for_manifest(),
        model_args=model_args_record(trainer.model_args),
        tokenizer=tokenizer_fingerprint(trainer.tokenizer),
        precision="bfloat16" if trainer.parallel_dims.compute_dtype == torch.bfloat16 else "float32",
        weights_only=weights_only,
    )
    if not weights_only:
        run.lr_scheduler = encode(trainer.lr_schedulers.state_dict(), "the schedulers' state_dict()")
        tensors |= _optimizer_tensors(trainer) | _capture_loader(trainer, run) | _capture_callbacks(trainer, run)
    return tensors, run


def weight_tensors(trainer: TrainState) -> dict[str, Tensor]:
    return {keys.WEIGHTS + name: weight for name, weight in named_weights(trainer.model_parts).items()}


def tokenizer_fingerprint(tokenizer: Any) -> str | None:
    """Return the tokenizer's own fingerprint, or else a hash of its size and its tokens for a sample text."""
    if tokenizer is None or hasattr(tokenizer, "fingerprint"):
        return tokenizer and str(tokenizer.fingerprint)
    return hashlib.sha256(repr([tokenizer.vocab_size, *map(int, tokenizer.encode(_PROBE))]).encode()).hexdigest()


def model_args_record(args: Any) -> dict[str, Any]:
    """Return the args' fields that JSON can hold. The others, such as functions, come from the flavor again."""
    if dataclasses.is_dataclass(args) and not isinstance(args, type):
        fields = dataclasses.asdict(args)
    else:
        fields = args if isinstance(args, dict) else getattr(args, "__dict__", {})
    record = {}
    for name, value in fields.items():
        try:
            record[str(name)] = encode(value, name)
        except ConfigError:
            continue
    return record


def split_tensors(state: dict[str, Any], path: tuple[str, ...] = ()) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Split nested dicts into their tensors, by joined keys, and the same dicts without the tensors."""
    tensors, rest = {}, {}
    for key, value in state.items():
        if isinstance(key, str) and isinstance(value, Tensor):
            tensors[keys.join((*path, key))] = value
        elif isinstance(key, str) and isinstance(value, dict):
            inner, rest[key] = split_tensors(value, (*path, key))
            tensors |= inner
        else:
            rest[key] = value
    return tensors, rest


def _json_tensor(value: Any, where: str) -> Tensor:
    """Store a value as a tensor of JSON bytes. It differs between ranks, so rank 0's manifest cannot hold it."""
    return torch.frombuffer(bytearray(json.dumps(encode(value, where)).encode()), dtype=torch.uint8)


def _optimizer_tensors(trainer: TrainState) -> dict[str, Tensor]:
    packed = trainer.optimizer_state.pack()
    tensors = {keys.OPTIMIZER + key: tensor for key, tensor in packed.tensors.items()}
    for key, value in packed.values.items():
        tensors[keys.OPTIMIZER_JSON + key] = _json_tensor(value, f"the optimizer's state of {key}")
    return tensors


def _capture_loader(trainer: TrainState, run: SavedState) -> dict[str, Tensor]:
    dims, where = trainer.parallel_dims, "the dataloader's state_dict()"
    if not hasattr(trainer.dataloader, "state_dict"):
        raise ConfigError(
            "the spec's dataloader has no state_dict(), so a resume would repeat its data; "
            "add state_dict and load_state_dict, or set checkpoint.enable = false"
        )
    state = trainer.dataloader.state_dict()
    if isinstance(state, dict) and state.get("layout_independent") is True:
        run.dataloader = encode(state, where)
        return {}
    run.dataloader_ranks = dims.size("batch")
    tensor = _json_tensor(state, where)
    is_duplicate = any(dims.index(axis) for axis in ("pp", "cp", "tp"))  # Reads the same samples as another rank.
    return {} if is_duplicate else {f"{keys.DATALOADER_JSON}{dims.index('batch')}": tensor}


def _capture_callbacks(trainer: TrainState, run: SavedState) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for callback in trainer.callbacks:
        if state := callback.state_dict():
            if callback.name in run.callbacks:
                raise ConfigError(f"two callbacks with state are named {callback.name}; give one another `name`")
            own, rest = split_tensors(state)
            run.callbacks[callback.name] = encode(rest, f"{callback.name}.state_dict()")
            tensors |= {keys.callback_prefix(callback.name) + key: tensor for key, tensor in own.items()}
    return tensors
