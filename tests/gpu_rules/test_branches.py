"""The branches that only a GPU takes, trained on CPU tensors: flex attention, and grouped and scaled products."""

import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.utils import counters
from torch.distributed.fsdp import FSDPModule

from tests.families import GPT_OSS, MTP, QWEN3_MOE, QWEN3_NEXT
from tests.gpu_rules.stand_in import as_on_a_gpu
from tests.gpu_rules.traffic import Traffic
from tests.tiny import logged, tiny_config
from torchtitan_like import Trainer
from torchtitan_like.callback import Callback
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.nn import Masking, kernels
from torchtitan_like.nn.experts import grouped_linear
from torchtitan_like.runtime.device import repeatable
from torchtitan_like.runtime.layouts import parse_layout

BASE = {"optimizer.name": "SGD", "optimizer.lr": 0.5, "checkpoint.enable": False, "data.num_workers": 0}
BASE |= {"model.args.n_heads": 2, "model.args.n_kv_heads": 1, "training.local_batch_size": 1}
BASE |= {"training.global_batch_size": 2}
ON_GPU = {
    "training.mixed_precision_param": "bfloat16",
    "compile.enable": True,
    "activation_checkpoint.mode": "selective",
}
ORDINARY = {"training.exact": False}
PRODUCTS = ("aten.mm", "aten._scaled_mm", "aten._grouped_mm", "flex_attention", "aten._scaled_dot", "symm_mem")


class CompilesOnlyAtFirst(Callback):
    def after_step(self, trainer, result):
        torch.compiler.set_stance("fail_on_recompile")

    def close(self):
        torch.compiler.set_stance("default")


def products(graphs):
    names = (name.removesuffix(".default") for graph in graphs for name in graph)
    return Counter(name.rpartition(".")[2] for name in names if name.startswith(PRODUCTS))


def train_compiled(config):
    """The products in all forward graphs and in all backward ones, and the options of torch.compile."""
    counters.clear()
    with as_on_a_gpu() as graphs:
        Trainer(config, [CompilesOnlyAtFirst()]).train()
    assert not counters["graph_break"], counters["graph_break"]
    return products(graphs.forward), products(graphs.backward), graphs.options


def beside_a_cpu(tmp_path, settings, own, train=train_compiled, rel=2e-2):
    alone, config = tiny_config(tmp_path, BASE | settings, "cpu"), tiny_config(tmp_path, BASE | settings | ON_GPU | own)
    Trainer(alone).train()
    found = train(config)
    assert logged(config, "grad_norm") == pytest.approx(logged(alone, "grad_norm"), rel=rel)
    return found


def test_flex_attention_and_float8_are_one_graph_for_all_blocks_and_recompute_no_product(tmp_path):
    settings = {"training.seq_len": 144, "data.document_masking": True}
    recipe = "rowwise" if torch.__version__ >= "2.13" else "tensorwise"  # 2.11 has no other on a CPU.
    float8 = {"plugins.float8.recipe_name": recipe}
    forward, backward, options = beside_a_cpu(tmp_path, settings, float8, rel=5e-2)
    assert forward == {"_scaled_mm": 7, "flex_attention": 1}
    assert backward == {"_scaled_mm": 14, "flex_attention_backward": 1}
    assert ({"emulate_precision_casts": True} in options) == (recipe == "rowwise")


def test_experts_are_compiled_for_any_number_of_rows(tmp_path):
    settings = QWEN3_MOE | {"training.seq_len": 24}
    forward, backward, options = beside_a_cpu(tmp_path, settings, {})
    assert (forward["_grouped_mm"], backward["_grouped_mm"]) == (3, 6)
    assert {"wrap_inductor_compiled_regions": True} in options


def test_asynchronous_tensor_parallel_fuses_every_collective_of_a_block(tmp_path):
    own = parse_layout("tp=2").overrides() | {"parallelism.enable_async_tensor_parallel": True}
    settings = {"model.args.n_kv_heads": 2, "training.local_batch_size": 2}
    forward, backward, _ = beside_a_cpu(tmp_path, settings, own, lambda config: run_ranks(2, train_compiled, config)[0])
    assert (forward["fused_all_gather_matmul"], forward["fused_matmul_reduce_scatter"]) == (2, 2)
    assert backward["fused_all_gather_matmul"] >= 2


def train_each(configs):
    for name, config in configs.items():
        with pytest.MonkeyPatch.context() as patch:
            if "2.11" in name:
                patch.delattr(FSDPModule, "reset_iter_state", raising=False)
            if config.compile.enable:
                train_compiled(config)
                continue
            with as_on_a_gpu(compiles=False):
                Trainer(config).train()


def test_other_families_teachers_and_exact_runs_take_a_gpus_branches_on_two_ranks(tmp_path):
    eager, taught = {"compile.enable": False}, {"distillation.teacher": "sample-teacher"}
    cases = {
        "windows and sinks": GPT_OSS | eager | {"training.seq_len": 136, "model.args.head_dim": 16},
        "hybrid": QWEN3_NEXT | eager,
        "predicting": MTP | eager,
        "taught": taught | eager,
        "taught, as on torch 2.11": taught | eager,
        "exact": {"training.exact": True},
    }
    base, alone, split = BASE | {"training.steps": 2}, {}, {}
    for number, (name, settings) in enumerate(cases.items()):
        Trainer(alone.setdefault(name, tiny_config(tmp_path, base | settings | ORDINARY, f"cpu-{number}"))).train()
        split[name] = tiny_config(tmp_path, base | ON_GPU | settings, str(number))
    run_ranks(2, train_each, split, timeout=3600)
    for name in cases:
        assert logged(split[name], "grad_norm") == pytest.approx(logged(alone[name], "grad_norm"), rel=2e-2), name


def test_flash_linear_attention_is_sought_outside_the_graph_and_left_out_of_exact_runs(monkeypatch):
    on_gpu, choices = SimpleNamespace(dtype=torch.bfloat16, shape=(16,), is_cuda=True), kernels.Kernels()
    monkeypatch.setattr(kernels, "_HAS_FLA", False)
    choose = torch.compile(lambda x: choices.delta_rule(on_gpu, on_gpu) or -x, backend="eager", fullgraph=True)
    assert choose(torch.ones(())) == -1
    monkeypatch.setattr(kernels, "_HAS_FLA", True)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", SimpleNamespace(chunk_gated_delta_rule=abs))
    assert choices.delta_rule(on_gpu, on_gpu)(-3) == 3
    with repeatable(torch.device("cuda")):
        assert choices.delta_rule(on_gpu, on_gpu) is None


def traced(configs):
    """For each, the bytes that FSDP gathers and the number of all-reduces."""
    found = []
    for config in configs:
        with as_on_a_gpu(compiles=False):
            (traffic := Traffic()).train(config)
        gathers = [call for call in traffic.calls if call.by_fsdp and call.kind == "all_gather"]
        sent = sum(call.elements * getattr(torch, call.dtype).itemsize for call in gathers)
        found.append((sent, sum(call.kind == "all_reduce" for call in traffic.calls)))
    return found


def test_float8_all_gather_sends_less_for_the_same_run_and_resumes(tmp_path):
    plain = BASE | ON_GPU | {"plugins.float8": {}, "compile.enable": False, "activation_checkpoint.mode": "none"}
    plain |= {"checkpoint.enable": True, "checkpoint.interval": 1, "checkpoint.keep_latest_k": 0}
    gathers = plain | {"plugins.float8.enable_fsdp_float8_all_gather": True}
    ahead = gathers | {"plugins.float8.precompute_float8_dynamic_scale_for_fsdp": True}
    configs = [tiny_config(tmp_path, each, str(number)) for number, each in enumerate([plain, gathers, ahead])]
    branch = {
        "checkpoint.initial_load_path": f"{tmp_path}/2/checkpoint/step-1",
        "checkpoint.initial_load_model_only": False,
    }
    configs.append(tiny_config(tmp_path, ahead | branch))
    (whole, _), (less, scales), (_, scales_ahead), _ = run_ranks(2, traced, configs)[0]
    linears = 2 * 32 * 32 + 2 * 32 * 16 + 3 * 32 * 48
    assert whole - less == 3 * 3 * linears  # A byte each, in three steps of three gathers.
    assert scales - scales_ahead == 3 * 3 * 7 - 4
    assert logged(configs[1]) == pytest.approx(logged(configs[0]), rel=5e-3)
    assert logged(configs[2]) == logged(configs[1]) and logged(configs[3]) == logged(configs[2])[1:]


@pytest.mark.parametrize(("dtype", "width"), [(torch.bfloat16, 16), (torch.bfloat16, 8), (torch.float32, 8)])
def test_the_last_queries_of_a_sequence_take_the_flash_kernel_where_it_fits(dtype, width):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 256, *shape, dtype=dtype) for shape in ((4, 16), (2, 16), (2, width)))
    expected = Masking()(q[:, :, 0])(q.float(), k.float(), v.float())[:, 128:]
    with as_on_a_gpu(compiles=False):
        attend = Masking().build(range(128, 256), 256, None, q.device)
        calls, flex = [], attend.flex
        attend.flex = lambda *tensors, **options: calls.append(tensors[2].shape[-1]) or flex(*tensors, **options)
        torch.testing.assert_close(attend(q[:, 128:], k, v).float(), expected, rtol=0, atol=2e-2)
    assert calls == ([] if dtype == torch.bfloat16 else [16])  # Flex attention takes no fewer features.


def test_float32_attention_repeats_shared_keys(monkeypatch):
    heads, q, k = [], torch.ones(1, 4, 4, 8), torch.ones(1, 4, 2, 8)
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention", lambda q, k, *_, **__: heads.append(k.shape[1]) or q
    )
    with as_on_a_gpu():
        for dtype in (torch.float32, torch.bfloat16):
            Masking()(q[:, :, 0])(q.to(dtype), k.to(dtype), k.to(dtype))
        Masking().build(range(2, 4), 4, None, q.device)(q[:, 2:], k, k)  # A later chunk, which flash does not take.
    assert heads == [4, 2, 4]


def test_an_idle_expert_gets_zeros_whatever_the_kernel_leaves(monkeypatch):
    monkeypatch.setattr("torch.nn.functional.grouped_mm", lambda rows, weight, offs: weight.sum() * torch.nan)
    weight = torch.ones(2, 8, 8, requires_grad=True)
    with as_on_a_gpu():
        grouped_linear(torch.ones(3, 8, dtype=torch.bfloat16), weight, torch.tensor([3, 0])).backward()
    assert weight.grad[0].isnan().all() and not weight.grad[1].any()
