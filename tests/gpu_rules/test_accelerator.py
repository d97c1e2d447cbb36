"""On a fake accelerator, an operator that mixes its tensors with a CPU's raises, as it would on a GPU."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from tests import families
from tests.tiny import tiny_config
from torchtitan_like import engine
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.model.info import ModelInfo
from torchtitan_like.objective.losses import CrossEntropy

FAMILIES = {"llama3": {}} | {name: each for name, each in vars(families).items() if name.isupper()}


def step(config, has_stray):
    spec = engine.find_spec(config)
    model = engine.build_blueprint(spec, engine.resolve_model_args(spec, config, None))
    if has_stray:
        model.norm.register_forward_hook(lambda module, inputs, output: output + torch.ones(output.shape[-1]))
    with FakeTensorMode(allow_non_fake_inputs=True), torch.autograd.set_multithreading_enabled(False):
        named = (*model.named_parameters(), *model.named_buffers())
        types = {name: torch.bfloat16 if isinstance(x, torch.nn.Parameter) else x.dtype for name, x in named}
        tensors = {
            name: torch.empty(x.shape, dtype=types[name], device="gpu", requires_grad=x.requires_grad)
            for name, x in named
        }
        tokens = torch.zeros(2, 16, dtype=torch.long, device="gpu")
        inputs = {name: tokens for name in ("document_ids", "positions") if ModelInfo(model).takes(name)}
        logits = torch.func.functional_call(model, tensors, (tokens,), inputs)
        CrossEntropy(z_loss=0.1)(logits, tokens).backward()
        return {x.grad.device.type for x in tensors.values() if x.grad is not None}


def step_all(configs):
    _setup_privateuseone_for_python_backend("gpu")  # For the rest of the process.
    torch.gpu.get_amp_supported_dtype = lambda: [torch.bfloat16]
    with pytest.raises(RuntimeError, match="two different devices|same device"):
        step(configs["llama3"], has_stray=True)
    return {name: step(config, has_stray=False) for name, config in configs.items()}


def test_no_family_has_a_stray_cpu_tensor(tmp_path):
    configs = {name: tiny_config(tmp_path, each | {"model.args.vocab_size": 64}) for name, each in FAMILIES.items()}
    assert run_ranks(1, step_all, configs, timeout=3600) == [{name: {"gpu"} for name in FAMILIES}]
