import dataclasses
import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from tests.checkpoint.runs import (
    At,
    Average,
    assert_identical,
    build,
    contents,
    listing,
    live_state,
    saved_state,
    stop_at,
    train,
)
from tests.tiny import logged, tiny_file, write_corpus
from torchtitan_like import ConfigError, get_train_spec
from torchtitan_like.checkpoint import open_checkpoint


@pytest.mark.parametrize("optimizer", ["AdamW", "SGD", "Muon"])
def test_a_run_resumed_twice_equals_the_unbroken_run_bit_for_bit(tmp_path, optimizer):
    write_corpus(tmp_path / "corpus.jsonl", documents=6)  # So that epochs end between the stops.
    settings, averages = {"optimizer.name": optimizer}, [Average(), Average()]
    whole = train(tmp_path, settings, [averages[0]], run="whole")
    train(tmp_path, settings, [Average(), stop_at(1)])
    train(tmp_path, settings, [Average(), stop_at(4)])
    resumed = build(tmp_path, settings, [averages[1]])
    assert (resumed.step, resumed.checkpointer.resumed) == (4, True)
    resumed.train()

    assert_identical(live_state(resumed), live_state(whole))
    assert_identical(averages[1].means, averages[0].means)
    assert averages[1].count == 6
    for key in ("step", "loss", "lr", "tokens"):
        assert logged(resumed.config, key) == logged(whole.config, key)


def test_the_safetensors_library_reads_what_was_saved(unbroken):
    folder = unbroken.run / "checkpoint" / "step-6"
    assert listing(folder) == ["manifest.json", "rank-00000.safetensors"]
    assert_identical(load_file(folder / "rank-00000.safetensors"), unbroken.state)
    assert json.loads((folder / "manifest.json").read_text())["format_version"] == 2


def test_a_checkpoint_opens_by_run_folder_or_step(unbroken):
    steps = [open_checkpoint(unbroken.run / path).step for path in ("", "checkpoint", "checkpoint/step-2/")]
    assert steps == [6, 6, 2]
    saved = open_checkpoint(unbroken.run)
    assert (saved.tokens, saved.config.training.seq_len, saved.model_args["dim"]) == (6 * 4 * 16, 16, 32)
    assert (saved.tokenizer_folder / "tokenizer.json").is_file()
    for name in saved.weight_names:
        assert np.array_equal(saved.read_weight(name), unbroken.state[f"model/{name}"])


@pytest.mark.parametrize("enable", [True, False])
def test_running_a_finished_run_again_overwrites_nothing_and_says_what_to_do(tmp_path, cli, enable):
    file = tiny_file(tmp_path, {"checkpoint.enable": enable})
    assert cli("train", file)[0] == 0
    before = contents(tmp_path / "run")
    status, _, err = cli("train", file, "--optimizer.lr", "0.5")
    assert status == 2 and "Changed: optimizer.lr from" in err and "--job.dump_folder" in err
    status, _, err = cli("train", file, "--training.local_batch_size", "2")
    assert status == 0
    assert "has already run 3 steps" in err and "--job.dump_folder" in err
    assert ("--training.steps 6" in err) == enable
    if not enable:
        assert cli("train", file, "--training.steps", "9")[0] == 2
    assert contents(tmp_path / "run") == before


def test_raising_the_steps_extends_a_run_and_says_how_the_rate_moves(tmp_path, capfd):
    train(tmp_path, {"lr_scheduler.decay_ratio": 0.5})
    extended = train(tmp_path, {"lr_scheduler.decay_ratio": 0.5, "training.steps": 8})
    assert logged(extended.config, "step") == list(range(1, 9))
    err = capfd.readouterr().err
    assert "training.steps from 6 to 8" in err
    assert f"to {logged(extended.config, 'lr')[6]:.3g}" in err and "lr_scheduler.total_steps" in err


def test_an_unset_global_batch_is_kept_from_the_first_launch(tmp_path, capfd):
    unset = {"training.global_batch_size": None}
    train(tmp_path, {**unset, "training.local_batch_size": 3}, [stop_at(1)])
    assert "unset; using 3" in capfd.readouterr().err
    (tmp_path / "run" / "config.toml").unlink()
    assert train(tmp_path, unset, [stop_at(2)]).config.training.global_batch_size == 3
    for step in (1, 2):  # As after a kill before the first save.
        (tmp_path / f"run/checkpoint/step-{step}").rename(tmp_path / f"gone-{step}")
    assert train(tmp_path, unset, [stop_at(1)]).config.training.global_batch_size == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.args.n_layers": 1}, "model.args.n_layers from 2 to 1"),
        ({"model.args.n_heads": 2, "model.args.n_kv_heads": 1}, "model.args.n_heads from 4 to 2"),
        ({"model.args.rope_theta": 7.0}, "model.args.rope_theta"),
        ({"optimizer.name": "SGD"}, "optimizer.name from AdamW to SGD"),
        ({"training.seq_len": 8}, "seq_len"),
        ({"training.seed": 1}, "seed"),
        ({"training.global_batch_size": 2}, "batch"),
        ({"checkpoint.folder": "elsewhere"}, "this run has some in checkpoint"),
        ({"checkpoint.load_step": 3}, "its steps are: 2, 4, 6"),
    ],
)
def test_a_resume_that_would_be_wrong_is_refused_and_changes_nothing(finished, tmp_path, change, message):
    before = contents(tmp_path / "run")
    with pytest.raises(ConfigError, match=message):
        train(tmp_path, {"training.steps": 8, **change})
    assert contents(tmp_path / "run") == before


def test_a_resume_on_edited_data_is_refused(finished, tmp_path):
    write_corpus(tmp_path / "corpus.jsonl", seed=1)
    with pytest.raises(ConfigError, match="files or the tokenizer of corpus have changed"):
        train(tmp_path, {"training.steps": 8})


def test_another_tokenizer_of_the_same_size_is_refused(tmp_path):
    class Shifted:
        vocab_size, bos_id, eos_id = 300, None, 299

        def __init__(self, shift):
            self.encode = lambda text: [byte + shift for byte in text.encode()]

    def spec(shift):
        builders = {"build_tokenizer_fn": lambda config: Shifted(shift), "build_dataloader_fn": Counting}
        return dataclasses.replace(get_train_spec("llama3"), **builders)

    train(tmp_path, callbacks=[stop_at(1)], spec=spec(0))
    with pytest.raises(ConfigError, match="the tokenizer's content"):
        train(tmp_path, spec=spec(1))


def test_hyper_parameters_come_from_the_config(finished, tmp_path):
    trainer = train(tmp_path, {"training.steps": 7, "optimizer.weight_decay": 0.5, "optimizer.lr": 0.25})
    group = next(iter(trainer.optimizers)).param_groups[0]
    assert (group["weight_decay"], group["initial_lr"]) == (0.5, 0.25)


def test_load_step_goes_back_once_and_keeps_what_came_later(finished, tmp_path, unbroken):
    back = {"checkpoint.load_step": 2, "optimizer.lr": 0.01}
    train(tmp_path, back, [stop_at(3)])
    assert listing(finished) == ["aside-step-4-rewound", "aside-step-6-rewound", "step-2", "step-3"]
    assert_identical(saved_state(finished / "aside-step-6-rewound"), unbroken.state)
    assert (tmp_path / "run/metrics-rewound.jsonl").read_text() == (unbroken.run / "metrics.jsonl").read_text()

    restarted = build(tmp_path, back)
    assert restarted.step == 3
    restarted.train()
    assert logged(restarted.config, "step") == [1, 2, 3, 4, 5, 6]


def test_a_part_left_out_of_a_resume_starts_afresh_only_once(finished, tmp_path):
    settings = {"training.steps": 8, "checkpoint.exclude_from_loading": ["optimizer"]}
    train(tmp_path, settings, [stop_at(7)])
    state = live_state(train(tmp_path, settings))
    assert {float(value) for key, value in state.items() if key.endswith("/step")} == {2}


def test_a_new_run_starts_from_anothers_weights_at_a_longer_sequence(tmp_path, unbroken):
    settings = {"checkpoint.initial_load_path": str(unbroken.run), "training.seq_len": 32, "model.args.rope_theta": 9e5}
    trainer = build(tmp_path, settings, [stop_at(2)])
    seen, step = live_state(trainer), trainer.step
    trainer.train()
    assert_identical(seen, {key: value for key, value in unbroken.state.items() if key.startswith("model/")})
    assert (step, trainer.checkpointer.resumed) == (0, False)
    restarted = build(tmp_path, settings)
    restarted.close()
    assert restarted.step == 2


def test_a_branch_goes_on_exactly_and_leaves_its_source_alone(tmp_path, unbroken):
    before, source = contents(unbroken.run), str(unbroken.run / "checkpoint/step-2")
    branch = train(tmp_path, {"checkpoint.initial_load_path": source, "checkpoint.initial_load_model_only": False})
    assert logged(branch.config) == unbroken.losses[2:]
    assert_identical(live_state(branch), unbroken.state)
    assert contents(unbroken.run) == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.args.n_layers": 3}, "layers.2.* is new.* checkpoint.initial_fresh"),
        ({"model.args.n_layers": 1}, "layers.1.* is gone"),
        ({"model.args.ffn_dim": 64}, r"from \[48, 32\] to \[64, 32\]"),
        ({"model.args.n_heads": 2, "model.args.n_kv_heads": 1}, "n_heads from 4 to 2"),
        ({"checkpoint.initial_load_model_only": False}, "leaves nothing to train"),
        ({"checkpoint.initial_load_path": "/no/such/run"}, "initial_load_path: /no/such/run is not a folder"),
    ],
)
def test_a_start_from_weights_that_do_not_fit_is_refused(tmp_path, unbroken, change, message):
    with pytest.raises(ConfigError, match=message):
        train(tmp_path, {"checkpoint.initial_load_path": str(unbroken.run), **change})


def test_a_last_save_of_weights_only_is_small_and_costs_no_resumable_one(tmp_path, capfd):
    settings = {
        "checkpoint.last_save_model_only": True,
        "checkpoint.export_dtype": "bfloat16",
        "checkpoint.keep_latest_k": 1,
    }
    state = live_state(train(tmp_path, settings))
    saved = open_checkpoint(tmp_path / "run")
    assert set(saved.index) == {key for key in state if key.startswith("model/")}
    assert all(torch.equal(saved.read(key), torch.tensor(state[key]).bfloat16()) for key in saved.index)
    assert listing(tmp_path / "run/checkpoint") == ["step-4", "step-6"]
    assert train(tmp_path, settings).checkpointer.already_finished
    assert "Extend it" not in capfd.readouterr().err
    with pytest.raises(ConfigError, match="holds only weights"):
        train(tmp_path, {**settings, "training.steps": 8})


def test_a_save_by_the_clock_comes_between_the_intervals(tmp_path):
    def age(trainer):
        trainer.checkpointer._last_save_time -= 3600

    train(tmp_path, {"checkpoint.interval": 100, "checkpoint.interval_minutes": 59}, [At(3, age)])
    assert listing(tmp_path / "run/checkpoint") == ["step-3", "step-6"]


class Counting:
    """A spec's own loader, with a state of its own on each rank."""

    def __init__(self, dp_world_size, dp_rank, tokenizer, job_config):
        self.rows, self.state = 4 // dp_world_size, {"position": (100 * dp_rank, b"\xff"), 7: np.int64(1)}

    def __iter__(self):
        while True:
            position, mark = self.state["position"]
            self.state["position"] = (position + 1, mark)
            tokens = torch.randint(200, (self.rows, 17), generator=torch.Generator().manual_seed(position))
            yield {"input": tokens[:, :-1]}, tokens[:, 1:]

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_a_specs_own_loader_optimizer_and_scheduler_resume_exactly(tmp_path):
    class Optimizers(list):
        def step(self):
            self[0].step()

        def zero_grad(self):
            self[0].zero_grad()

    spec = dataclasses.replace(
        get_train_spec("llama3"),
        build_dataloader_fn=Counting,
        build_optimizers_fn=lambda parts, *_: Optimizers([torch.optim.Adafactor(parts[0].parameters())]),
        build_lr_schedulers_fn=lambda optimizers, *_: torch.optim.lr_scheduler.ExponentialLR(optimizers[0], 0.5),
    )
    whole = train(tmp_path, run="whole", spec=spec)
    train(tmp_path, callbacks=[stop_at(3)], spec=spec)
    resumed = train(tmp_path, spec=spec)
    assert_identical(live_state(resumed), live_state(whole))
    assert resumed.dataloader.state == {"position": (6, b"\xff"), 7: 1}


def test_a_state_that_needs_pickle_is_refused_before_the_first_step(tmp_path):
    class Holding(Counting):
        def state_dict(self):
            return {"reader": object()}

    trainer = build(tmp_path, spec=dataclasses.replace(get_train_spec("llama3"), build_dataloader_fn=Holding))
    with pytest.raises(ConfigError, match=r"dataloader's state_dict\(\)\['reader'\] is a object"):
        trainer.train()
    assert trainer.step == 0
