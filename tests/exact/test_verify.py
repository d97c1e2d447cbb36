"""Under `training.exact`, `verify` keeps the run's precision and dropout, and allows no difference."""

from tests.exact.runs import BFLOAT16, EXACT
from tests.tiny import tiny_config, tiny_file
from torchtitan_like.tools.verify.runs import gather


def test_every_column_is_identical(cli, tmp_path):
    config = tiny_file(tmp_path, EXACT | BFLOAT16 | {"model.name": "noisy", "optimizer.name": "Muon"})
    status, out, err = cli("verify", config, "--layout", "pp=2", "--checks=none")
    assert (status, out.splitlines()[2].split()) == (0, ["pp=2", "same", *["identical"] * 7]), out + err
    assert "pp=2 has the same bits as one process" in out and "Dropout is off" not in err


def test_the_plain_loop_is_left_out_only_for_a_model_that_draws(tmp_path):
    configs = (tiny_config(tmp_path, EXACT | {"model.name": name}, name) for name in ("llama3", "noisy"))
    assert [gather(config, tmp_path, must_save=False).draws for config in configs] == [False, True]


def test_a_difference_of_rounding_fails(cli, tmp_path):
    status, out, _ = cli(
        "verify", tiny_file(tmp_path, EXACT | {"model.name": "rounds"}), "--layout", "dp_shard=2", "--checks=none"
    )
    assert status == 1 and "DIFFERS" in out
    assert 0 < max(float(line.split()[-1]) for line in out.splitlines() if ": gradients: " in line) < 1e-5
