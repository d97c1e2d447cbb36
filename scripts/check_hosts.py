"""Launchers on hosts with addresses of their own, in network namespaces. It needs root and iproute2.

    python scripts/check_hosts.py [cut] [lost]

`cut`: two hosts, whose link goes down in a step and comes back. `lost`: three hosts, of which one loses its power.
With `training.exact`, each job must log the losses of one process on one host, bit for bit.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts import namespaces
from tests.launch.jobs import CHECKOUT, wait_until, with_hooks
from tests.tiny import logged, tiny_config, tiny_file
from torchtitan_like import Trainer

SETTINGS = {"training.steps": 8, "training.exact": True, "training.global_batch_size": 6}
SETTINGS |= {"training.local_batch_size": 1, "checkpoint.interval": 2, "checkpoint.async_mode": "disabled"}
PAUSE = """
def before_step(self, trainer):
    if trainer.step == 6 and not (HERE / "go").exists():
        (HERE / f"paused-{RANK}").touch()
        while not (HERE / "go").exists():
            time.sleep(0.1)
"""
CUT_SECONDS = 10


def run(trouble: str, folder: Path, patience: int) -> tuple[list[float], str]:
    """The job's losses, and what its first host printed."""
    count = 2 if trouble == "cut" else 3
    config = tiny_file(folder, SETTINGS | with_hooks(folder, PAUSE) | {"comm.train_timeout_seconds": patience})
    with namespaces.hosts(count) as hosts:
        launchers = []
        for number, host in enumerate(hosts):
            variables = {"PYTHON": sys.executable, "CONFIG_FILE": str(config), "NGPU": "1", "NNODES": f"2:{count}"}
            variables |= {"RDZV_ENDPOINT": hosts[0].address, "RDZV_LOCAL_ADDR": host.address, "LOG_RANK": "0,1,2"}
            variables["RDZV_CONF"] = (
                f"is_host={int(number == 0)},last_call_timeout={patience},read_timeout={10 * patience}"
            )
            environment = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
            with (folder / f"host{number}.log").open("w") as log:
                output = {"stdout": log, "stderr": subprocess.STDOUT}
                launchers.append(host.start([CHECKOUT / "run_train.sh"], env=environment | variables, **output))
        wait_until(lambda: len(list(folder.glob("paused-*"))) == count, launchers[0], 30 * patience)
        if trouble == "cut":
            hosts[-1].set_link(up=False)
            (folder / "go").touch()
            time.sleep(CUT_SECONDS)
            assert len(logged(tiny_config(folder))) == 5, "the job went on without its link"
            hosts[-1].set_link(up=True)
        else:
            hosts[-1].lose()
            (folder / "go").touch()
        statuses = [launcher.wait(30 * patience) for launcher in launchers[:2]]
        assert statuses == [0, 0], f"the launchers ended with {statuses}"
    return logged(tiny_config(folder)), (folder / "host0.log").read_text()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("troubles", nargs="*", metavar="cut|lost", default=["cut", "lost"])
    parser.add_argument("--patience", type=int, default=30, help="seconds for a step, and for hosts to gather")
    options = parser.parse_args()
    if not set(options.troubles) <= {"cut", "lost"}:
        parser.error("the troubles are cut and lost")
    if not namespaces.are_possible():
        parser.error("network namespaces need root and iproute2")

    folder, failed = Path(tempfile.mkdtemp(prefix="hosts-")), False
    print(f"The runs and their logs are in {folder}.", flush=True)
    Trainer(alone := tiny_config(folder, SETTINGS)).train()
    for trouble in options.troubles:
        (folder / trouble).mkdir()
        losses, log = run(trouble, folder / trouble, options.patience)
        failed |= (differs := losses != logged(alone))
        restarts = "after a restart" if "restart 1 of" in log else "with no restart"
        print(
            f"{trouble}: {'DIFFERENT' if differs else 'the same'} losses in {len(losses)} steps, {restarts}", flush=True
        )
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
