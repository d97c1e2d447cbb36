import pytest

from scripts import chaos


@pytest.mark.parametrize("layouts", ["changing", "same"])
def test_a_run_killed_in_every_phase_ends_where_an_unbroken_run_does(capfd, layouts):
    status = chaos.main(["--kills", "4", "--seed", "1", "--layouts", layouts])
    out, err = capfd.readouterr()
    assert status == 0, out + err
    assert "(1 start-up, 1 step, 1 save, 1 retention)" in out
