"""What a run relies on is true of the model, or the run takes another path, or it stops and names the module."""

from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from tests.model import faulty
from tests.tiny import tiny_config
from torchtitan_like import Callback, ConfigError, Trainer, TrainSpec, Traits, load_config, resolve
from torchtitan_like.hub.inference.sampling import Sampling, generate
from torchtitan_like.runtime.device import CUDA
from torchtitan_like.runtime.layouts import parse_layout
from torchtitan_like.step.objective.probe import SAMPLES, is_sum
from torchtitan_like.tools.verify import verify

MASKED = {"data.document_masking": True}
SIXTH = {"model.name": "sixth", "model.args.n_layers": 6}
MIXER = r"layers\.1\.mixer \(Mixer\)"


def odd(folder, flavor, layout="dp_shard=1", settings=None):
    model = {"model.name": "quirky", "model.flavor": flavor}
    return tiny_config(folder, model | parse_layout(layout).overrides() | (settings or {}))


@pytest.mark.parametrize(
    ("flavor", "layout", "settings", "message"),
    [
        *((name, "cp=2", {}, f"{MIXER} mixes positions") for name in ("recurrent", "far", "counting", "detached")),
        *((name, "tp=2", {}, f"{MIXER} needs more than the slice") for name in ("recurrent", "counting")),
        *((name, "pp=1", MASKED, f"document_masking is true, but {MIXER} reads") for name in ("far", "gathering")),
        *((name, "pp=1", {}, f"{MIXER} lets a token see later ones") for name in ("peeking", "pooling")),
        ("rolling", "dp_shard=2", {"model.name": "declared"}, f"{MIXER} lets the samples"),
        ("rolling", "pp=1", {"model.name": "declared", "training.local_batch_size": 2}, "local_batch_size = 4"),
        ("neighbour", "cp=2", {}, "Odd mixes positions"),
        ("neighbour", "pp=1", MASKED, "Odd reads across"),
        ("window_in_forward", "cp=2", {}, r"layers\.0\.attention \(Attention\) mixes positions"),
        ("unprobeable", "cp=2", {}, r"Odd could not be probed \(ZeroDivisionError.*Traits\(context_parallel=True\)"),
        ("unprobeable", "pp=1", MASKED, r"Traits\(separate_documents=True\)"),
        ("plain", "pp=1", {"model.name": "mean"}, 'build_loss_fn is not a sum.*reduction="sum"'),
        ("plain", "cp=2", {"model.name": "by_sample"}, "is not a sum over positions"),
        ("plain", "cp=2", {"model.name": "late_tokens", "training.seq_len": 256}, "is not a sum over positions"),
        ("plain", "pp=1", {"model.name": "mean_of_each"}, "is not a sum over each sample's tokens"),
        ("distant", "cp=2", {"training.seq_len": 1024, "model.args.vocab_size": 10**5}, f"{MIXER} mixes positions"),
        ("whole_tokens", "tp=2", {}, "Odd, which then raises .* needs more than the slice"),
        ("dropping", "dp_shard=2", {"model.name": "declared"}, f"{MIXER} lets the samples"),
        ("plain", "dp_shard=2", {"model.name": "remembering"}, "Remembering lets the samples"),
        *((name, "tp=2", SIXTH, r"layers\.5 \(Block\) needs more") for name in faulty.KEPT),
        ("stashing", "pp=2", {}, r"layers\.1 \(MixingBlock\) uses a module or a tensor"),
        ("borrowing", "pp=2", {"model.name": "gru"}, "Plain.head uses a module or a tensor"),
        ("looped", "pp=2", {"model.name": "gru"}, "once and in order, but layers.0"),
        ("capped", "pp=1", {"model.name": "gru"}, r"must return self.head\(hidden\) as it is"),
    ],
)
def test_what_would_be_wrong_is_refused_with_its_module(tmp_path, flavor, layout, settings, message):
    with pytest.raises(ConfigError, match=message):
        resolve(odd(tmp_path, flavor, layout, settings))


@pytest.mark.parametrize(
    ("flavor", "layout", "settings"),
    [
        ("recurrent", "dp_shard=2,pp=2", {}),
        ("recurrent", "tp=2", {"model.name": "whole"}),
        ("gathering", "cp=2,tp=2", {}),
        ("window_in_build", "cp=2", MASKED),
        ("neighbour", "tp=2", {}),
        ("stashing", "tp=2,cp=2", MASKED),
        ("plain", "pp=2", {"model.name": "gru"}),
        ("peeking", "pp=1", {"model.name": "declared"}),
        ("unprobeable", "pp=1", {"model.name": "declared"} | MASKED),
    ],
)
def test_what_is_right_or_declared_is_accepted(tmp_path, flavor, layout, settings):
    assert resolve(odd(tmp_path, flavor, layout, settings)).layout == parse_layout(layout)


def test_a_model_that_cannot_be_probed_trains_only_if_a_real_batch_shows_it_causal(tmp_path, monkeypatch):
    Trainer(odd(tmp_path / "causal", "unprobeable")).train()
    unprobeable, peeking = faulty.MIXERS["unprobeable"], faulty.MIXERS["peeking"]
    monkeypatch.setitem(faulty.MIXERS, "unprobeable", lambda x, context: peeking(unprobeable(x, context), context))
    with pytest.raises(ConfigError, match="Odd lets a token see later ones"):
        Trainer(odd(tmp_path / "peeking", "unprobeable", settings={"training.steps": 12})).train()


def test_a_model_that_peeks_is_refused_if_a_loader_of_its_own_gives_the_next_tokens(tmp_path):
    ids = torch.randint(200, (4, 17), generator=torch.Generator().manual_seed(0))
    loader = [({"input": ids[:, :-1]}, ids[:, 1:])] * 12
    spec = TrainSpec(faulty.Odd, faulty.FLAVORS, build_dataloader_fn=lambda **_: loader)
    config = odd(tmp_path, "peeking", settings={"training.steps": 12, "checkpoint.enable": False})
    with pytest.raises(ConfigError, match="Odd lets a token see later ones"):
        Trainer(config, spec=spec).train()


def test_a_loss_that_takes_no_part_of_a_batch_must_say_that_it_is_a_sum(tmp_path):
    def loss(logits, labels):
        return F.cross_entropy(logits.view(64, -1), labels.view(64), reduction="sum")

    with pytest.raises(ConfigError, match="fails on a part of a batch .*`is_sum = True`"):
        Trainer(odd(tmp_path, "plain"), spec=faulty.with_loss(loss)).train()
    loss.is_sum = True
    Trainer(odd(tmp_path, "plain"), spec=faulty.with_loss(loss)).train()


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_sum_is_told_from_a_mean_where_the_predictions_are_flat_or_come_with_a_weight(reduction):
    def loss(predictions, labels):
        hidden, weight, scale = predictions
        return F.cross_entropy(scale * hidden @ weight.T, labels.flatten(), reduction=reduction)

    predictions = torch.randn(4 * 5, 8), torch.randn(12, 8), torch.tensor(2.0)
    assert is_sum(loss, predictions, {"labels": torch.randint(12, (4, 5))}, SAMPLES) == (reduction == "sum")


def test_a_fault_in_the_last_of_126_blocks_of_405b_is_found(tmp_path):
    large = load_config("llama3_405b", {"plugins": {}})
    args = faulty.Args(**vars(resolve(large, planned=CUDA).model_args), oddity="recurrent")
    probes = resolve(large, spec=TrainSpec(faulty.Odd, {"405B": args}), planned=CUDA).probes
    assert probes.trait("causal").holds
    assert probes.trait("context_parallel", False) == (False, "layers.125.mixer (Mixer)")


@pytest.mark.parametrize("name", ["llama3_405b", "deepseek_v3_671b"])
def test_the_largest_shipped_models_have_every_trait(name):
    probes = resolve(load_config(name), planned=CUDA).probes
    traits = [["causal"], ["separate_documents"], ["tokenwise_head"], ["tensor_parallel"], ["context_parallel", True]]
    traits += [["pipeline_parallel"]]
    assert [probes.trait(*trait) for trait in traits] == [(True, "")] * len(traits)


class AgainstPlainPyTorch(Callback):
    """Compares the first step's loss, terms and gradients with those of `objective(model, inputs, labels)`."""

    def __init__(self, objective):
        self.objective, self.compared = objective, False

    def on_train_start(self, trainer):
        self.model = trainer.spec.model_cls(trainer.model_args)
        self.model.load_state_dict(trainer.model_parts[0].state_dict())

    def before_update(self, trainer, result):
        total, terms = self.objective(self.model, *result.batch.share)
        found = {"loss": result.loss, **result.terms}
        assert {name: float(x) for name, x in found.items()} == pytest.approx(
            {name: x.item() for name, x in terms.items()}, rel=1e-5
        )
        expected = torch.autograd.grad(total, list(self.model.parameters()))
        for (name, parameter), gradient in zip(trainer.model_parts[0].named_parameters(), expected, strict=True):
            assert (parameter.grad - gradient).norm() <= 1e-5 * gradient.norm(), name
        self.compared = True


def assert_equals_plain(config, objective):
    Trainer(config, [check := AgainstPlainPyTorch(objective)]).train()
    assert check.compared


LONG = {"training.seq_len": 1100, "training.steps": 1, "training.global_batch_size": 2, "checkpoint.enable": False}


@pytest.mark.parametrize("name", ["quirky", "by_sample"])
def test_a_head_or_loss_that_reads_other_positions_is_right_past_one_chunk(tmp_path, name):
    def objective(model, inputs, labels):
        logits = model(inputs["input"])
        loss = (
            F.cross_entropy(logits.mT, labels)
            if name == "quirky"
            else faulty.by_sample(logits, labels) / labels.numel()
        )
        return loss, {"loss": loss}

    flavor = "neighbour" if name == "quirky" else "plain"
    assert_equals_plain(odd(tmp_path, flavor, settings=LONG | {"model.name": name}), objective)


def test_a_recurrent_layer_of_torch_and_a_head_with_further_arguments_train_as_written(tmp_path):
    def objective(model, inputs, labels):
        loss = F.cross_entropy(model(inputs["input"]).mT, labels)
        return loss, {"loss": loss}

    assert_equals_plain(odd(tmp_path, "plain", settings={"model.name": "gru", "training.steps": 1}), objective)


def test_a_loss_with_labels_of_its_own_shape_is_checked_on_the_first_batch(tmp_path, capsys):
    Trainer(odd(tmp_path / "sum", "plain", settings={"model.name": "pairs"})).train()
    assert "could not" not in capsys.readouterr().err
    with pytest.raises(ConfigError, match="is not a sum over the samples"):
        Trainer(odd(tmp_path / "mean", "plain", settings={"model.name": "mean_of_pairs"})).train()


@pytest.mark.parametrize(("flavor", "caches"), [("gathering", True), ("recurrent", False), ("counting", False)])
@torch.no_grad()
def test_generation_uses_the_cache_only_where_that_gives_the_same_text(tmp_path, capsys, flavor, caches):
    run = resolve(odd(tmp_path, flavor))
    model, ids = run.spec.model_cls(run.model_args), [1, 2, 3]
    for parameter in model.parameters():
        parameter.copy_(torch.randn(parameter.shape, generator=torch.Generator().manual_seed(parameter.numel())))
    for _ in range(12):
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
    numbers = SimpleNamespace(vocab_size=run.model_args.vocab_size, decode=lambda ids: "".join(f" {id}" for id in ids))
    assert generate(model, numbers, ids[:3], 12, Sampling(temperature=0)) == numbers.decode(ids[3:])
    assert ("without the cache" not in capsys.readouterr().err) == caches


def test_verify_probes_at_the_length_that_it_shrinks(tmp_path):
    with pytest.raises(ConfigError, match=f"{MIXER} mixes positions"):
        next(verify(odd(tmp_path, "distant", settings={"training.seq_len": 1024}), [parse_layout("cp=2")]))


def test_a_constant_in_a_buffer_keeps_its_value(tmp_path):
    trainer = Trainer(odd(tmp_path, "moe", settings={"model.name": "scaled"}))
    trainer.close()
    assert trainer.model_parts[0].embed_scale == pytest.approx(32**0.5)
    assert not trainer.model_parts[0].layers[0].feed_forward.router.left_empty.any()


def test_resolve_leaves_its_config_alone_and_cannot_be_changed(tmp_path):
    config = tiny_config(tmp_path, {"training.global_batch_size": None, "model.flavor": None})
    before, run = config.model_copy(deep=True), resolve(config, 2)
    assert config == before and (run.config.training.global_batch_size, run.config.compile.enable) == (8, False)
    with pytest.raises(AttributeError):
        run.config = replace(run).config


def test_a_batch_norm_in_a_model_that_cannot_be_probed_keeps_the_batch_whole(tmp_path):
    class Normed(faulty.Odd):
        def __init__(self, args):
            super().__init__(args)
            self.statistics = torch.nn.BatchNorm1d(args.dim)

    with pytest.raises(ConfigError, match=r"statistics \(BatchNorm1d\) lets the samples"):
        resolve(odd(tmp_path, "unprobeable", "dp_shard=2"), spec=TrainSpec(Normed, faulty.FLAVORS))


@pytest.mark.parametrize("peeks", [False, True])
@pytest.mark.parametrize("form", ["flat", "tokenwise"])
def test_a_real_batch_shows_causality_whatever_the_form_of_the_predictions(tmp_path, monkeypatch, form, peeks):
    class Flat(torch.nn.Module):
        def __init__(self, args):
            super().__init__()
            self.inner = faulty.Odd(args)
            self.init_weights = lambda *_: [torch.nn.init.normal_(x, std=0.1) for x in self.parameters()]

        def forward(self, tokens, sample_weights=None):
            return self.inner(tokens, sample_weights=sample_weights).flatten(0, 1)

    class Tokenwise(faulty.Odd):
        traits = Traits(tokenwise_head=True)

    def loss(logits, labels):
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="sum")

    unprobeable, peeking = faulty.MIXERS["unprobeable"], faulty.MIXERS["peeking"]
    if peeks:
        monkeypatch.setitem(faulty.MIXERS, "unprobeable", lambda x, context: peeking(unprobeable(x, context), context))
    spec = TrainSpec(Flat if form == "flat" else Tokenwise, faulty.FLAVORS, build_loss_fn=lambda *_, **__: loss)
    config = odd(tmp_path, "unprobeable", settings={"training.steps": 12, "checkpoint.enable": False})
    with pytest.raises(ConfigError, match="lets a token see later ones") if peeks else nullcontext():
        Trainer(config, spec=spec).train()
