import sys

import pytest

from scripts import chaos


@pytest.mark.parametrize("layouts", ["changing", "same"])
def test_a_run_killed_in_every_phase_ends_where_an_unbroken_run_does(capfd, layouts):
    status = chaos.main(["--kills", "4", "--seed", "1", "--layouts", layouts])
    out, err = capfd.readouterr()
    assert status == 0, out + err
    assert "(1 start-up, 1 step, 1 save, 1 retention)" in out


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/shm")
def test_a_job_under_the_launcher_survives_every_kind_of_fault_with_the_unbroken_runs_bits(capfd):
    status = chaos.main(["--faults", "8", "--seed", "1", "--layouts", "changing"])
    out, err = capfd.readouterr()
    assert status == 0, out + err
    assert "8 faults" in out and "1 stopped rank, 1 damaged copy, 1 damaged checkpoint, 1 lost memory" in out
