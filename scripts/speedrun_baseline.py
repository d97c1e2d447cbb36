"""nanoGPT's CPU recipe for character-level Shakespeare, in plain PyTorch: what scripts/speedrun.py compares with.

A GPT-2 of 4 layers, 4 heads and width 128, without biases or dropout, takes 2,000 steps of 12 random windows of 64
characters. AdamW's rate rises for 100 steps to 1e-3 and falls by a cosine to 1e-4.
"""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LAYERS, HEADS, WIDTH, CONTEXT, BATCH, STEPS, WARMUP = 4, 4, 128, 64, 12, 2000, 100


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH, bias=False) for _ in range(2))
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.attention_out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.mlp_out = nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.attention_out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.up(self.norms[1](x))))


class GPT(nn.Module):
    def __init__(self, vocab_size: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(vocab_size, WIDTH)
        self.positions = nn.Parameter(torch.empty(CONTEXT, WIDTH))
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
        for name, parameter in self.named_parameters():
            if parameter.ndim == 2:
                nn.init.normal_(parameter, std=0.02 / math.sqrt(2 * LAYERS) if "_out" in name else 0.02)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss of [batch, CONTEXT + 1] characters."""
        logits = F.linear(self.layers(self.characters(windows[:, :-1]) + self.positions), self.characters.weight)
        return F.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


class Baseline:
    def __init__(self, train: bytes, validation: bytes, seed: int) -> None:
        alphabet, ids = torch.tensor(list(train + validation)).unique(return_inverse=True)
        self.train, self.validation = ids.split([len(train), len(validation)])
        torch.manual_seed(seed)
        self.model = GPT(len(alphabet))
        self.generator = torch.Generator().manual_seed(seed)
        matrices = [parameter for parameter in self.model.parameters() if parameter.ndim == 2]
        gains = [parameter for parameter in self.model.parameters() if parameter.ndim == 1]
        groups = [{"params": matrices, "weight_decay": 0.1}, {"params": gains, "weight_decay": 0.0}]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

    def steps(self) -> Iterator[None]:
        """Train, pausing after each step, so that other runs can be timed in between."""
        windows = self.train.unfold(0, CONTEXT + 1, 1)
        for step in range(1, STEPS + 1):
            cosine = (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2
            for group in self.optimizer.param_groups:
                group["lr"] = 1e-3 * step / WARMUP if step < WARMUP else 1e-4 + 9e-4 * cosine
            self.model(windows[torch.randint(len(windows), (BATCH,), generator=self.generator)]).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            yield

    @torch.no_grad()
    def validation_loss(self) -> float:
        windows = self.validation.unfold(0, CONTEXT + 1, CONTEXT)
        return sum(float(self.model(batch)) * len(batch) for batch in windows.split(BATCH)) / len(windows)
