import io
from contextlib import redirect_stderr

from tests.tiny import tiny_config, tiny_file
from torchtitan_like import Trainer
from torchtitan_like.launch.spawn import run_ranks
from torchtitan_like.runtime.layouts import Layout
from torchtitan_like.tools.verify import laptop


def verify(cli, tmp_path, spec, *arguments):
    config = tiny_file(tmp_path, {"job.imports": ["tests.specs"], "model.name": spec, "training.local_batch_size": 2})
    return cli("verify", config, "--checks", "none", *arguments)


def rows(out):
    _, alone, *others = out.split("\n\n")[0].splitlines()
    assert alone.split()[:3] == ["one", "process", "same"]
    return {line.split()[0]: line.split()[1] for line in others}


def test_a_sound_outside_model_passes_on_every_axis_though_its_key_bias_has_no_gradient(cli, tmp_path):
    status, out, _ = verify(cli, tmp_path, "described")
    assert rows(out) == dict.fromkeys(["dp_shard=2", "dp_replicate=2", "tp=2", "cp=2", "pp=2"], "same")
    assert status == 0 and " - " not in out
    assert not (tmp_path / "run").exists()


def test_a_spec_with_its_own_parallelize_fn_and_loader_passes_by_replay(cli, tmp_path):
    status, out, err = verify(cli, tmp_path, "stock_torch", "--layout", "dp_shard=2", "--layout", "tp=2")
    assert (status, rows(out)) == (0, {"dp_shard=2": "same", "tp=2": "same"})
    assert "replays the batches" in err


def test_a_gradient_scaled_by_the_degree_is_named(cli, tmp_path):
    status, out, _ = verify(cli, tmp_path, "scaled_by_degree", "--layout", "dp_shard=2")
    assert status == 1 and "gradients: tok_embeddings.weight differs" in out


def test_a_missing_all_reduce_is_named(cli, tmp_path):
    status, out, _ = verify(cli, tmp_path, "missing_all_reduce", "--layout", "dp_replicate=2")
    assert status == 1 and "the gradient of tok_embeddings.weight differs" in out


def test_an_init_that_depends_on_the_rank_is_named(cli, tmp_path):
    status, out, _ = verify(cli, tmp_path, "rank_init", "--layout", "dp_shard=2")
    assert status == 1 and "initial weights: head.bias differs" in out


def test_a_big_flavor_with_absent_data_is_shrunk_and_says_so(cli, tmp_path):
    big = ["--model.flavor", "8B", "--training.seq_len", "8192", "--training.dataset_path", tmp_path / "absent"]
    status, out, err = cli(
        "verify", "debug", *big, "--training.global_batch_size", "2", "--layout", "tp=2", "--checks=none"
    )
    assert (status, rows(out)) == (0, {"tp=2": "same"})
    assert "embedded corpus" in err and "8,030,261,248 parameters" in err and "model.args.dim = 128" in err


def test_a_big_gpt_with_functional_dropout_raises_no_false_alarm(cli, tmp_path):
    config = tiny_file(tmp_path, {"job.imports": ["tests.specs"], "model.name": "gpt", "model.args": None})
    status, out, err = cli("verify", config, "--layout", "dp_shard=2", "--checks=none")
    assert (status, rows(out)) == (0, {"dp_shard=2": "same"}), out + err
    assert "model.args.n_embd = 120" in err and "Dropout is off" in err
    assert "vocab_size" not in err and "draws random numbers" not in err


def test_an_axis_that_the_spec_turns_down_fails_only_when_asked_for(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(laptop, "_SINGLE_AXES", [Layout(tp=2), Layout(dp_replicate=2)])
    status, out, err = verify(cli, tmp_path, "stock_ddp")
    assert (status, rows(out)) == (0, {"dp_replicate=2": "same"}) and "Not checking tp=2" in err
    assert verify(cli, tmp_path, "stock_ddp", "--layout", "tp=2")[0] == 1


def test_a_parallelize_fn_that_ignores_tensor_parallel_is_pointed_out(tmp_path):
    settings = {"job.imports": ["tests.specs"], "model.name": "missing_all_reduce", **Layout(tp=2).overrides()}
    assert "ignores tensor_parallel_degree" in run_ranks(2, said_while_building, tiny_config(tmp_path, settings))[0]


def said_while_building(config):
    with redirect_stderr(io.StringIO()) as said:
        Trainer(config).close()
    return said.getvalue()


def test_a_layout_that_cannot_work_is_refused(cli, tmp_path):
    status, _, err = verify(cli, tmp_path, "plain", "--layout", "tp=2")
    assert status == 2 and "Plain has no `sharding`" in err
