"""Running lm-evaluation-harness tasks on a trained model. This module needs the `eval` extra."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import Any

import lm_eval
import torch
from lm_eval.models.utils import normalize_gen_kwargs
from torch import nn

from torchtitan_like.callback import SampleLosses
from torchtitan_like.engine.trained import TrainedModel
from torchtitan_like.errors import ConfigError, RunError
from torchtitan_like.hub.inference.harness import LikelihoodModel, find_tasks, reported
from torchtitan_like.hub.inference.sampling import Sampling, generate, is_causal, prompt_ids
from torchtitan_like.protocols import Batch
from torchtitan_like.runtime.dims import ParallelDims
from torchtitan_like.step.scoring import score_pairs, token_scores


class HarnessModel(LikelihoodModel):
    """Any causal model as the harness wants it. It sees the last `window` tokens of a request."""

    def __init__(self, model: nn.Module, tokenizer: Any, window: int, batch_size: int) -> None:
        super().__init__(tokenizer, window)
        self.model, self.rows = model, batch_size

    @torch.no_grad()
    def _loglikelihood_tokens(self, requests: list[Any], **options: Any) -> Sequence[tuple[float, bool]]:
        dims = ParallelDims()
        dims.device = next(self.model.parameters()).device

        def score_share(share: Batch) -> SampleLosses:
            logits = self.model(share[0]["input"].to(dims.device))
            return SampleLosses(range(self.rows), token_scores(logits, share[1].to(dims.device)).sum(1))

        return score_pairs([request[1:] for request in requests], self.window, dims, self.rows, False, score_share)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        texts = []
        for seed, (prompt, given) in enumerate(request.args for request in requests):
            settings = normalize_gen_kwargs(given)
            temperature = settings.get("temperature", 1.0) if settings["do_sample"] else 0.0
            sampling = Sampling(temperature, settings.get("top_k", 0), settings.get("top_p", 1.0), seed)
            count, ids = settings["max_gen_toks"], prompt_ids(self.encoder, prompt)
            ids = ids[count - self.window :] if count < self.window else ids  # As lm-eval leaves room for the answer.
            texts.append(generate(self.model, self.encoder, ids, count, sampling, self.window, settings["until"], True))
        return texts


def run_tasks(
    trained: TrainedModel, device: torch.device, names: Sequence[str], folder: str | None, **options: Any
) -> dict[str, float]:
    """Each figure as `TASK/METRIC`. `options` are those of `lm_eval.simple_evaluate`."""
    if trained.tokenizer is None or not is_causal(trained.blueprint):
        raise ConfigError(f"--tasks needs a causal model with a tokenizer, which {trained.config.model.name} is not")
    manager, training = find_tasks(names, folder), trained.config.training
    model = HarnessModel(trained.build(device), trained.tokenizer, training.seq_len, training.local_batch_size)
    try:
        with redirect_stdout(sys.stderr):
            report = lm_eval.simple_evaluate(model, tasks=list(names), task_manager=manager, **options)
    except OSError as error:
        raise RunError(f"lm-eval could not read a task's data: {error}") from None
    return {f"{task}/{metric}": value for task, metric, value in reported(report)}
