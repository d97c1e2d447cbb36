"""Each row of `verify` passes a sound run, and catches and names a fault that is planted for it."""

import inspect
import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from tests import families
from tests.model.test_passes import previous
from tests.tiny import tiny_config, tiny_file
from torchtitan_like import Callback, Plugin, Traits, engine, get_train_spec, train_spec
from torchtitan_like.kernels.attention import OwnAttend
from torchtitan_like.models.llama3.hf import LlamaAdapter
from torchtitan_like.models.llama3.model import Llama
from torchtitan_like.nn import AuxiliaryLoss, Block
from torchtitan_like.optim import OptimizersContainer
from torchtitan_like.step import runner
from torchtitan_like.tools.verify import CHECKS, plain
from torchtitan_like.tools.verify.laptop import laptop_config
from torchtitan_like.tools.verify.rows import prepare

ROWS = ["one process", *CHECKS]


def failures(folder, names, settings=None):
    config = laptop_config(tiny_config(folder, settings), [], folder / "unused")
    rows, _ = prepare(config, folder / "rows", must_save=True)
    found = dict(zip(names, rows.each(names), strict=True))
    assert not [each.error or each.skipped for each in found.values() if each.error or each.skipped]
    return {name: each.failures for name, each in found.items() if each.failures}


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """The rows among `names` that fail for a Llama whose spec has these changes."""
    monkeypatch.setattr(torch, "compile", partial(_traced_only, torch.compile))

    def run(names, **changes):
        monkeypatch.setitem(train_spec._registered, "planted", replace(get_train_spec("llama3"), **changes))
        return failures(tmp_path, ["one process", *names], {"model.name": "planted"})

    return run


def _traced_only(compile, function, options=None, **rest):
    return compile(function, backend="eager", **rest)


def with_blocks(change):
    class Changed(Block):
        def forward(self, x, context):
            return super().forward(change(self, x, context), context)

    class Model(Llama):
        traits = Traits(recomputable=True)

        def __init__(self, args):
            super().__init__(args)
            for number, block in enumerate(self.layers):
                block.__class__, block.number, block.spread = Changed, number, AuxiliaryLoss("spread")

    return Model


def spread_over(dim):
    return lambda block, x, context: block.spread(x, (x - x.mean(dim, True)).square().sum(-1), context.sample_weights)


IN_BLOCKS = {
    "padding": spread_over(1),
    "packing": lambda block, x, context: x * (1 + torch.arange(x.shape[1])[:, None] / 10),
    "local_batch_size": spread_over(0),
    "recomputation": lambda block, x, context: x * previous(vars(context), block, 2 * x).exp(),
    "compiling": lambda block, x, context: x * (1.1 if torch.compiler.is_compiling() else 1),
}


@pytest.mark.parametrize("row", IN_BLOCKS)
def test_a_model_to_which_it_matters_fails_that_row(plant, row):
    found = plant([row], model_cls=with_blocks(IN_BLOCKS[row]))
    assert list(found) == [row] and "gradients" in found[row]


def test_a_fault_of_the_runner_shows_in_one_process(plant, monkeypatch):
    count = runner.denominator
    monkeypatch.setattr(runner, "denominator", lambda batch: count(batch) + 1)
    assert {"loss", "gradients"} <= plant([])["one process"].keys()


def test_a_fault_of_our_optimizer_shows_in_the_weights(plant, monkeypatch):
    from torchtitan_like.optim import optimizer

    adam = optimizer.adam
    monkeypatch.setattr(optimizer, "adam", lambda *given, **named: adam(*given, **named | {"weight_decay": 0.0}))
    assert "weights" in plant([])["one process"]


def test_a_fault_of_our_kernels(plant, monkeypatch):
    attend = OwnAttend.__call__
    monkeypatch.setattr(OwnAttend, "__call__", lambda self, q, *others: attend(self, 1.01 * q, *others))
    assert list(plant(["kernels"])) == ["kernels"]


def test_an_optimizer_that_forgets_at_a_resume(plant):
    def build(parts, config, dims):
        optimizer, passes = torch.optim.SGD(parts[0].parameters(), 0.1), []
        parts[0].register_forward_hook(lambda *_: passes.append(1))  # So that no trial can step it.
        optimizer.register_step_pre_hook(lambda *_: optimizer.param_groups[0].update(lr=0.1 / len(passes)))
        return OptimizersContainer([optimizer])

    found = plant([], build_optimizers_fn=build)["one process"]
    assert list(found) == ["resume"] and found["resume"].where.startswith("weights: ")


def test_a_loader_that_forgets_at_a_resume(plant):
    class Forgetful:
        state_dict, load_state_dict = dict, print

        def __iter__(self):
            for step in itertools.count():
                ids = torch.randint(200, (4, 17), generator=torch.Generator().manual_seed(step))
                yield {"input": ids[:, :-1]}, ids[:, 1:]

    found = plant([], build_dataloader_fn=lambda **_: Forgetful())["one process"]
    assert list(found) == ["resume"] and found["resume"].where.startswith("batches: ")


def with_callback(monkeypatch, callback):
    class Planted(Plugin):
        name = "planted"

        def callbacks(self, trainer):
            return [callback()]

    monkeypatch.setattr(engine.unsplit, "active_plugins", lambda *_: [Planted({})])


def scale_weights(trainer, factor):
    trainer.model_parts[0].output.weight.detach().mul_(factor)


def test_a_callback_that_forgets_at_a_resume(plant, monkeypatch):
    class Shrink(Callback):
        steps = 0

        def after_step(self, trainer, result):
            self.steps += 1
            scale_weights(trainer, 1 - self.steps / 100)

    with_callback(monkeypatch, Shrink)
    assert list(plant([])["one process"]) == ["resume"]


def test_weights_that_only_validation_sees_fail_eval_and_the_export(plant, monkeypatch):
    class Swap(Callback):
        def before_validation(self, trainer):
            scale_weights(trainer, 2)

        def on_validation(self, trainer, metrics):
            scale_weights(trainer, 0.5)

    with_callback(monkeypatch, Swap)
    assert list(plant(["eval", "export"])) == ["eval", "export"]


def test_a_wrong_mapping_fails_transformers_and_the_export(plant):
    class Swapped(LlamaAdapter):
        def to_hf(self, state_dict):
            swap = {"gate_proj": "up_proj", "up_proj": "gate_proj"}
            names = {name: ".".join(swap.get(p, p) for p in name.split(".")) for name in super().to_hf(state_dict)}
            return {names[name]: x for name, x in super().to_hf(state_dict).items()}

    found = plant(["transformers", "eval", "export"], state_dict_adapter=Swapped)
    assert list(found) == ["transformers", "export"] and "gradients" in found["transformers"]


def test_experts_with_further_terms_muon_and_plugins_pass(tmp_path):
    settings = families.QWEN3_MOE | {"optimizer.name": "Muon", "training.z_loss": 0.01, "plugins.ema": True}
    assert failures(tmp_path, [row for row in ROWS if row != "compiling"], settings) == {}


def test_the_command_passes_shared_keys_on_every_axis_and_says_what_it_skips(tmp_path, cli):
    example = {"job.imports": [str(Path(__file__).parents[2] / "examples/shared_keys.py")], "model.name": "shared_keys"}
    file = tiny_file(tmp_path, example | {"model.args.n_layers": 4, "activation_checkpoint.mode": "selective"})
    status, out, err = cli("verify", file, "--layout=tp=2,pp=2", "--layout=dp_shard=2,cp=2", "--checks=transformers")
    assert status == 0 and out.count(" same ") == 3, out + err
    assert "transformers is skipped: shared_keys has no class in transformers." in out


def test_the_docs_print_the_plain_loop():
    page = (Path(__file__).parents[2] / "docs/verify.md").read_text(encoding="utf-8")
    assert all(inspect.getsource(function) in page for function in (plain.next_token_loss, plain.train))
