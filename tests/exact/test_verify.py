"""Under `training.exact`, `verify` keeps the run's precision and dropout, and allows no difference."""

from tests.exact.runs import BFLOAT16, EXACT
from tests.tiny import tiny_file


def test_every_column_is_identical(cli, tmp_path):
    config = tiny_file(tmp_path, EXACT | BFLOAT16 | {"model.name": "noisy", "optimizer.name": "Muon"})
    status, out, err = cli("verify", config, "--layout", "pp=2", "--checks=none")
    assert (status, out.splitlines()[2].split()) == (0, ["pp=2", "same", *["identical"] * 7]), out + err
    assert "pp=2 has the same bits as one process" in out and "Dropout is off" not in err


def test_a_difference_of_rounding_fails(cli, tmp_path):
    status, out, _ = cli(
        "verify", tiny_file(tmp_path, EXACT | {"model.name": "rounds"}), "--layout", "dp_shard=2", "--checks=none"
    )
    assert status == 1 and "DIFFERS" in out
    assert 0 < max(float(line.split()[-1]) for line in out.splitlines() if ": gradients: " in line) < 1e-5
