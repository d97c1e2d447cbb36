"""Models that transformers does not know, exported with their code."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.hub.models import importing, tensors_in, train
from tests.tiny import tiny_config

# A user's project, which imports its parts in all the usual ways, and also holds what a model does not need.
PROJECT = {
    "__init__.py": "from .model import Odd as Odd",
    "activations.py": """
import torch.nn.functional as F
TABLE = {}
def register(function):
    TABLE[function.__name__] = function
    return function
@register
def gelu(x): return F.gelu(x)
TABLE["relu"] = F.relu
""",
    "parts/__init__.py": "from .blocks import *",
    "parts/blocks.py": """
import torch.nn as nn
from ..activations import TABLE
try:
    import an_absent_kernel
except ImportError:
    an_absent_kernel = None
class Block(nn.Linear):
    def forward(self, x, kind):
        assert an_absent_kernel is None
        return TABLE[kind](super().forward(x))
""",
    "scales.py": "def half(x): return x / 2",
    "model.py": """
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
import torch
from torch import nn
import odd_project.parts
from torchtitan_like import JobConfig, TrainSpec, register_train_spec
from torchtitan_like.nn import Masking
if TYPE_CHECKING:
    from an_absent_library import Hint

@dataclass
class Args:
    vocab_size: int = 0
    kinds: tuple[str, ...] = ("gelu", "relu")
    causal: bool = True
    squash: Any = torch.tanh
    def update_from_config(self, job_config: JobConfig):
        self.width = job_config.training.seq_len

class Block(odd_project.parts.Block):
    def forward(self, x, kind) -> "Hint":
        from .scales import half as halved
        return x + halved(super().forward(x, kind))  # é

class Odd(nn.Module):
    skip_parameters = ("noise",)
    def __init__(self, args):
        super().__init__()
        self.args, self.masking = args, Masking(args.causal)
        self.words, self.out = nn.Embedding(args.vocab_size, args.width), nn.Linear(args.width, args.vocab_size)
        self.out.weight, self.block = self.words.weight, Block(args.width, args.width)
        self.noise = nn.Parameter(torch.empty(args.width), requires_grad=False)
        self.register_buffer("ramp", torch.linspace(1, 2, args.width), persistent=False)
        self.register_buffer("drawn", torch.empty(args.width), persistent=False)
    def init_weights(self):
        for tensor in [*self.parameters(), self.drawn]:
            nn.init.normal_(tensor, std=0.3)
    def forward(self, tokens):
        x = (self.words(tokens) * self.ramp + self.noise + self.drawn)[:, :, None]
        x = self.masking(tokens)(x, x, x)[:, :, 0]
        for kind in self.args.kinds:
            x = self.block(x, kind)
        return self.out(self.args.squash(x))

class Indirect(Odd):
    def __init__(self, args):
        super().__init__(globals()["TrainSpec"] and args)

register_train_spec("odd", TrainSpec(Odd, {"causal": Args(), "masked": Args(causal=False)}))
register_train_spec("hidden", TrainSpec(Indirect, {"only": Args()}))
""",
}

READER = """
import json, sys
sys.modules.update(dict.fromkeys(["torchtitan_like", "odd_project", "tests"]))  # So that importing them fails.
import torch
from safetensors.torch import save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

for folder in sys.argv[1:]:
    is_masked = "AutoModelForMaskedLM" in json.load(open(f"{folder}/config.json"))["auto_map"]
    auto = AutoModelForMaskedLM if is_masked else AutoModelForCausalLM
    model, report = auto.from_pretrained(folder, trust_remote_code=True, output_loading_info=True)
    assert not any(report.values()), report
    tokens = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)("the loss", return_tensors="pt").input_ids
    bare = AutoModel.from_pretrained(folder, trust_remote_code=True)(tokens)
    mask = torch.tensor([[0] * 2 + [1] * 8])
    padded = model(torch.nn.functional.pad(tokens, (2, 0)), attention_mask=mask).logits[:, 2:]
    seen = {"logits": model(tokens).logits, "bare": bare.logits, "hidden": bare.last_hidden_state, "padded": padded}
    if not is_masked:
        seen["greedy"] = model.generate(tokens, max_new_tokens=4, do_sample=False)
    save_file({name: tensor.detach().contiguous() for name, tensor in seen.items()}, f"{folder}.safetensors")
"""
TOKENS = torch.tensor([list(b"the loss")])


@pytest.fixture(scope="module")
def odd(tmp_path_factory):
    folder = tmp_path_factory.mktemp("code") / "odd_project"
    (folder / "parts").mkdir(parents=True)
    for name, text in PROJECT.items():
        (folder / name).write_text(text, "utf-8")
    return {"job.imports": [str(folder)], "model.name": "odd", "model.args": None}


def test_models_load_with_their_code_where_this_package_cannot_be_imported(odd, cli, tmp_path, monkeypatch):
    cases = {
        "causal": odd,
        "masked": odd | {"model.flavor": "masked"},
        "registered_among_others": {"job.imports": ["tests.specs"], "model.name": "plain"},
        "experiment": {"model.name": "speedrun"},
        "diffusion": {"model.name": "diffusion"},
        "experts": {"model.name": "deepseek_v3", "model.args": {"dim": 32, "n_layers": 2, "n_shared_experts": 0}},
        "uneven_heads": {
            "model.args.dim": 30,
            "model.args.head_dim": 8,
            "model.args.rope_scaling": {"factor": 2.0, "original_max_position_embeddings": 8},
        },
    }
    models = {}
    for name, settings in cases.items():
        run, models[name] = train(tiny_config(tmp_path, settings | {"optimizer.lr": 0.05}, f"run_{name}"))
        status, _, error = cli("export", run, tmp_path / name)
        assert status == 0, error
    assert not {"model.noise", "model.ramp", "model.drawn"} & tensors_in(tmp_path / "causal").keys()
    assert "AutoModelForMaskedLM" in json.loads((tmp_path / "masked/config.json").read_text())["auto_map"]

    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    done = subprocess.run([sys.executable, "-I", "-c", READER, *cases], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for name, model in models.items():
        seen = load_file(tmp_path / f"{name}.safetensors")
        for key in ("logits", "bare", "padded"):
            torch.testing.assert_close(seen[key], model(TOKENS), atol=1e-5, rtol=0)
        if name not in ("masked", "diffusion"):
            assert seen["greedy"][0, 8:].tolist() == model(seen["greedy"])[0, 7:-1].argmax(-1).tolist()
    assert torch.allclose(
        models["causal"].out(load_file(tmp_path / "causal.safetensors")["hidden"]), models["causal"](TOKENS)
    )


def test_an_export_with_code_imports_again_without_running_it(cli, tmp_path):
    run, model = train(tiny_config(tmp_path, {"model.name": "speedrun", "optimizer.lr": 0.05}))
    assert cli("export", run, tmp_path / "out")[0] == 0
    (tmp_path / "out/modeling.py").write_text("raise SystemExit")
    _, again = train(importing(tmp_path, tmp_path / "out", {"model.name": "speedrun"}, "again"))
    torch.testing.assert_close(again(TOKENS), model(TOKENS), atol=1e-6, rtol=0)


def test_code_that_the_syntax_tree_does_not_lead_to_is_missed_at_export(odd, cli, tmp_path):
    run, _ = train(tiny_config(tmp_path, odd | {"model.name": "hidden", "training.steps": 1}))
    status, _, error = cli("export", run, tmp_path / "out")
    assert status == 2 and "Indirect cannot be built from a copy" in error and not (tmp_path / "out").exists()
