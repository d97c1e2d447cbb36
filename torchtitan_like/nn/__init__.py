"""Blocks that models share, in single-device PyTorch. Exported models carry these files, which import only torch."""

from torchtitan_like.nn.attention import Attention
from torchtitan_like.nn.auxiliary import AuxiliaryLoss, BatchTotal
from torchtitan_like.nn.context import Context, KVCache
from torchtitan_like.nn.convolution import short_convolution
from torchtitan_like.nn.decoder import Block, Decoder, DecoderArgs, Ends, layer_kinds
from torchtitan_like.nn.delta import delta_rule
from torchtitan_like.nn.experts import Experts, Mixture, MixtureArgs, MixtureDecoder, MixtureOfExperts
from torchtitan_like.nn.feed_forward import FeedForward
from torchtitan_like.nn.kernels import has_values, kernels_for
from torchtitan_like.nn.masking import Masking
from torchtitan_like.nn.norm import RMSNorm, ZeroCentredRMSNorm
from torchtitan_like.nn.rotary import Llama3Scaling, Rotary, YarnRotary, rotate
from torchtitan_like.nn.router import AuxiliaryLossRouter, BiasRouter, Router
from torchtitan_like.nn.sequence import SequenceView
from torchtitan_like.nn.sharding import ExtraInput, Sharding, Traits
from torchtitan_like.nn.shared import Shared
from torchtitan_like.nn.yarn import YarnScaling

__all__ = [
    "Attention",
    "AuxiliaryLoss",
    "AuxiliaryLossRouter",
    "BatchTotal",
    "BiasRouter",
    "Block",
    "Context",
    "Decoder",
    "DecoderArgs",
    "Ends",
    "Experts",
    "ExtraInput",
    "FeedForward",
    "KVCache",
    "Llama3Scaling",
    "Masking",
    "Mixture",
    "MixtureArgs",
    "MixtureDecoder",
    "MixtureOfExperts",
    "RMSNorm",
    "Rotary",
    "Router",
    "SequenceView",
    "Sharding",
    "Shared",
    "Traits",
    "YarnRotary",
    "YarnScaling",
    "ZeroCentredRMSNorm",
    "delta_rule",
    "has_values",
    "kernels_for",
    "layer_kinds",
    "rotate",
    "short_convolution",
]
