"""The paths that only a GPU takes: NCCL, bfloat16 by default, flex attention and compiled kernels."""

import pytest
import torch

from tests.tiny import logged, tiny_config, tiny_file
from torchtitan_like import Trainer

pytestmark = pytest.mark.gpu
SETTINGS = {
    "training.device": "cuda",
    "training.seq_len": 256,
    "model.args.head_dim": 16,
    "data.document_masking": True,
}


@pytest.mark.parametrize("compiled", [False, True])
def test_the_default_precision_follows_float32(tmp_path, compiled):
    exact = tiny_config(tmp_path, SETTINGS, "float32")
    fast = tiny_config(tmp_path, SETTINGS | {"training.mixed_precision_param": "auto", "compile.enable": compiled})
    for config in (exact, fast):
        Trainer(config).train()
    assert logged(fast, "grad_norm") == pytest.approx(logged(exact, "grad_norm"), rel=2e-2)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_every_axis_verifies_over_nccl(tmp_path, cli):
    status, out, _ = cli("verify", tiny_file(tmp_path, SETTINGS))
    assert status == 0, out
