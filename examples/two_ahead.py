"""A Llama with a second head, which predicts the token after the next. Its loss is logged as `loss/ahead`.

torchtitan-like verify debug --job.imports examples/two_ahead.py --model.name two_ahead --model.flavor small
"""

from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from torchtitan_like import Term, TrainSpec, register_train_spec
from torchtitan_like.models.llama3.model import Llama, LlamaArgs
from torchtitan_like.nn import RMSNorm
from torchtitan_like.protocols import IGNORE_INDEX, Batch


class TwoAhead(Llama):
    sharding = replace(Llama.sharding, after=("norm", "ahead"))

    def __init__(self, args: LlamaArgs) -> None:
        super().__init__(args)
        self.ahead = nn.Sequential(RMSNorm(args.dim, args.norm_eps), nn.Linear(args.dim, args.vocab_size, bias=False))


def labels_one_further(batch: Batch) -> Tensor:
    """It gets whole sequences, before context parallel cuts them."""
    inputs, labels = batch
    further = F.pad(labels[:, 1:], (0, 1), value=IGNORE_INDEX)
    if (ids := inputs.get("document_ids")) is not None:
        further = further.where(F.pad(ids[:, 1:], (0, 1)) == ids, IGNORE_INDEX)
    return further


def build_terms(job_config: Any, parallel_dims: Any, model_args: LlamaArgs) -> dict[str, Term]:
    return {"ahead": Term(head="ahead", labels=labels_one_further, weight=0.3)}


FLAVORS = {"small": LlamaArgs(dim=64, n_layers=4, n_heads=4)}
register_train_spec("two_ahead", TrainSpec(TwoAhead, FLAVORS, build_terms_fn=build_terms))
