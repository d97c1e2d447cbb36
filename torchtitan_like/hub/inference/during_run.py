"""Generating text with the model that is being trained, in any layout."""

import copy
from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn

from torchtitan_like.callback import TrainState
from torchtitan_like.errors import ConfigError
from torchtitan_like.hub.inference.sampling import Sampling, can_generate, generate, prompt_ids
from torchtitan_like.model.names import named_weights, whole
from torchtitan_like.runtime import world
from torchtitan_like.runtime.device import kind_of
from torchtitan_like.seeding import derive_seed


def sample(
    trainer: TrainState, prompts: Sequence[str], max_new_tokens: int = 64, sampling: Sampling | None = None
) -> list[str]:
    """Return the text that follows each prompt. Every rank must call it with the same prompts, and gets all texts.

    The draws follow from the run's seed, the step, the prompt and `sampling.seed`. A prompt that is given again gets
    other draws. Rank 0 generates with an unsplit copy of the model, so the run itself is not affected.
    """
    training, dims, sampling = trainer.config.training, trainer.parallel_dims, sampling or Sampling()
    if isinstance(prompts, str) or trainer.tokenizer is None or not can_generate(trainer.blueprint):
        raise ConfigError("sample needs a list of prompts, a tokenizer, and a model that is causal or has `generate`")
    if dims.disagreements({"prompts": list(prompts)}):
        raise ConfigError("the ranks have different prompts to sample from; give all of them to each rank")
    ids = [prompt_ids(trainer.tokenizer, prompt) for prompt in prompts]

    texts, window = [""] * len(prompts), training.seq_len_at(trainer.step)
    if (model := _gather_model(trainer)) is not None:
        for number, prompt in enumerate(prompts):
            repeats = list(prompts[:number]).count(prompt)
            own = replace(sampling, seed=derive_seed(training.seed, trainer.step, prompt, repeats, sampling.seed))
            texts[number] = generate(model, trainer.tokenizer, ids[number], max_new_tokens, own, window)
    world.wait_for_all()  # Generating may take longer than a collective would wait.
    if dims.world_size > 1 and texts:
        dist.broadcast_object_list(texts, src=0)
    return texts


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
