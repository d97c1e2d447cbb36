"""A torchtitan run goes on here with torchtitan's own next losses, from its checkpoint and on the same batches.

    pip install --no-deps --target FOLDER torchtitan==0.2.2
    python scripts/check_torchtitan.py FOLDER

For each family, torchtitan's model takes three steps of AdamW on two ranks under FSDP, saves, and takes three more.
"""

import argparse
import importlib
import sys
import tempfile
import types
from dataclasses import replace
from pathlib import Path
from unittest.mock import MagicMock

import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from torchtitan_like import Trainer, get_train_spec, load_config
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.metrics import read_records

SHAPE = {"dim": 64, "n_layers": 2, "n_heads": 4, "vocab_size": 257}
QWEN = {"n_kv_heads": 2, "head_dim": 16}
EXPERTS = {"num_experts": 4, "top_k": 2, "score_before_experts": False, "use_grouped_mm": False, "route_norm": True}
OUR_EXPERTS = {"n_experts": 4, "top_k": 2, "expert_dim": 32}
LATENT = {"q_lora_rank": 24, "kv_lora_rank": 32, "v_head_dim": 16}
CASES = {  # Their args, their experts' args, our args, and our layout beside one process.
    "llama3": (
        {"n_kv_heads": 2, "multiple_of": 64, "rope_theta": 5e5},
        None,
        {"n_kv_heads": 2, "ffn_dim": 192, "rope_scaling": {"factor": 8.0}},
        {"tensor_parallel_degree": 2, "data_parallel_shard_degree": 2},
    ),
    "qwen3 tied": (
        QWEN | {"hidden_dim": 96, "enable_weight_tying": True},
        None,
        QWEN | {"ffn_dim": 96, "tie_embeddings": True},
        {"pipeline_parallel_degree": 2, "data_parallel_shard_degree": 2},
    ),
    "qwen3 experts": (
        QWEN | {"moe_enabled": True, "moe_inter_dim": 32},
        EXPERTS | {"num_shared_experts": 0, "score_func": "softmax"},
        QWEN | OUR_EXPERTS | {"tie_embeddings": False, "aux_loss_weight": 0.0},
        {"expert_parallel_degree": 2, "data_parallel_shard_degree": 4},
    ),
    "deepseek_v3": (
        LATENT | {"inter_dim": 96, "moe_inter_dim": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8},
        EXPERTS,
        LATENT | OUR_EXPERTS | {"ffn_dim": 96, "head_dim": 16, "rope_dim": 8, "n_shared_experts": 1, "norm_eps": 1e-5},
        {"expert_parallel_degree": 2, "data_parallel_shard_degree": 4},
    ),
}
TOKENS = torch.randint(256, (8, 33), generator=torch.Generator().manual_seed(0))
TOLERANCE = 2e-5


def their_model(site: str, case: str) -> torch.nn.Module:
    """Only the model's own files are run. The rest of the package needs GPUs and more dependencies."""
    family, root = case.split()[0], Path(site, "torchtitan")
    for name in ("", ".models", f".models.{family}", ".protocols", ".tools"):
        sys.modules[f"torchtitan{name}"] = package = types.ModuleType(name)
        package.__path__ = [f"{root}{name.replace('.', '/')}"]
    for name in ("config", "components", "components.tokenizer", "models.moe.kernels", "models.utils"):
        sys.modules[f"torchtitan.{name}"] = MagicMock(trunc_normal_=torch.nn.init.trunc_normal_)
    sys.modules["torchtitan.protocols.train_spec"] = importlib.import_module("torchtitan.protocols.model")
    module = importlib.import_module(f"torchtitan.models.{family}.model.model")
    classes = {"llama3": "Transformer", "qwen3": "Qwen3", "deepseek_v3": "DeepSeekV3"}
    args, experts, *_ = CASES[case]
    if experts:
        args = args | {"moe_args": importlib.import_module("torchtitan.models.moe").MoEArgs(**experts)}
    args = getattr(module, f"{classes[family]}ModelArgs")(**SHAPE, **args, max_seq_len=32)
    args.moe_impl = "standard"
    torch.manual_seed(0)
    model = getattr(module, classes[family] + "Model" * (family != "llama3"))(args)
    model.init_weights()
    return model


def their_losses(site: str, folder: str) -> dict[str, list[float]]:
    found, mesh, histc = {}, init_device_mesh("cpu", (2,)), torch.histc
    torch.histc = lambda x, **options: histc(x.float(), **options).long()  # On a CPU it takes no integers.
    for case in CASES:
        model = fully_shard(their_model(site, case), mesh=mesh)
        optimizer, found[case] = torch.optim.AdamW(model.parameters(), 3e-3, (0.9, 0.95), weight_decay=0.1), []
        for step in range(1, 7):
            loss = F.cross_entropy(model(TOKENS[:, :-1]).flatten(0, 1), TOKENS[:, 1:].flatten())
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            if case == "deepseek_v3":  # What its optimizer's hook does.
                experts = model.layers["1"].moe
                change = 1e-3 * (experts.tokens_per_expert.mean() - experts.tokens_per_expert).sign()
                experts.expert_bias += change - change.mean()
                experts.tokens_per_expert.zero_()
            optimizer.step()
            optimizer.zero_grad()
            found[case].append(loss.item())
            if step == 3:
                flat = states.StateDictOptions(flatten_optimizer_state_dict=True)
                state = {"optimizer": states.get_optimizer_state_dict(model, optimizer, options=flat)}
                state |= {**states.get_model_state_dict(model), "train_state": {"step": 3, "ntokens_seen": 0}}
                dcp.save(state, checkpoint_id=f"{folder}/{case}/checkpoint/step-3")
    return found


class SameBatch:
    def __init__(self, dp_world_size: int, dp_rank: int, **_: object) -> None:
        self.rows = TOKENS.chunk(dp_world_size)[dp_rank]

    def __iter__(self):
        while True:
            yield {"input": self.rows[:, :-1]}, self.rows[:, 1:]


def go_on(folder: str, is_split: bool) -> None:
    for case, (*_, args, layout) in CASES.items():
        tables = {
            "job": {"dump_folder": f"{folder}/ours-{case}-{is_split}"},
            "model": {"name": case.split()[0], "args": SHAPE | args},
            "training": {"steps": 6, "seq_len": 32, "global_batch_size": 8, "mixed_precision_param": "float32"},
            "optimizer": {"lr": 3e-3, "groups": [{"pattern": "*", "weight_decay": 0.1}]},
            "lr_scheduler": {"warmup_steps": 0, "decay_ratio": 0},
            "checkpoint": {"enable": False, "initial_load_path": f"{folder}/{case}", "initial_load_model_only": False},
            "metrics": {"log_freq": 1, "enable_tensorboard": False},
            "parallelism": layout if is_split else {},
        }
        spec = replace(get_train_spec(case.split()[0]), build_dataloader_fn=SameBatch)
        Trainer(load_config(tables), spec=spec).train()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("site", metavar="FOLDER", help="where torchtitan 0.2.2 is installed")
    site, worst = parser.parse_args().site, 0.0
    with tempfile.TemporaryDirectory() as folder:
        theirs = run_ranks(2, their_losses, site, folder)[0]
        go_on(folder, is_split=False)
        run_ranks(4, go_on, folder, True)
        for case, losses in theirs.items():
            for is_split in (False, True):
                ours = [record["loss"] for record in read_records(f"{folder}/ours-{case}-{is_split}")]
                worst = max(worst, gap := max(abs(a - b) for a, b in zip(ours, losses[3:], strict=True)))
                print(f"{case}, {CASES[case][3] if is_split else 'one process'}: steps 4 to 6 differ by {gap:.1e}")
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
