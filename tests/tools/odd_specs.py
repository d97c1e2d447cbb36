"""Specs that fake tensors or FSDP find hard."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.specs import Bigram, flavors
from torchtitan_like import TrainSpec, register_train_spec


class ReadsValues(Bigram):
    def forward(self, tokens):
        return super().forward(tokens) * min(1, 1 + tokens.max().item())


class Scalar(Bigram):
    def __init__(self, args):
        super().__init__(args)
        self.gain = nn.Parameter(torch.ones(()))


def loss_in_pieces(job_config, parallel_dims):
    def loss(logits, labels):
        pieces = zip(logits.flatten(0, 1).split(8), labels.flatten().split(8), strict=True)
        return sum(F.cross_entropy(*piece, reduction="sum") for piece in pieces)

    return loss


register_train_spec("reads_values", TrainSpec(ReadsValues, flavors))
register_train_spec("scalar", TrainSpec(Scalar, flavors))
register_train_spec("loops", TrainSpec(Bigram, flavors, build_loss_fn=loss_in_pieces))
