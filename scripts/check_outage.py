"""A run's last save meets an S3 server that is stopped or frozen. It needs SeaweedFS's `weed` on the path.

    python scripts/check_outage.py [stopped] [frozen] [gone] [--seconds 120]

The trouble begins once a part of the checkpoint has been uploaded. `stopped` and `frozen` end after so many seconds,
and the run must finish. `gone` outlasts the run, which must save to its disk, and send that on at its next launch.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts.object_store import BUCKET, ObjectStore
from tests.launch.jobs import CHECKOUT, wait_until, with_hooks
from tests.tiny import tiny_file

TROUBLES = ("stopped", "frozen", "gone")
SETTINGS = {"training.steps": 4, "checkpoint.interval": 2, "model.args.dim": 1024, "model.args.ffn_dim": 1024}
PAUSE_IN_THE_UPLOAD = """
def on_checkpoint(self, trainer):
    import s3fs
    upload = s3fs.S3File._upload_chunk

    def upload_and_pause(file, final=False):
        result = upload(file, final)
        if file.path.endswith("step-4/rank-00000.safetensors") and not final:
            (HERE / "paused").touch()
            while not (HERE / "go").exists():
                time.sleep(0.05)
        return result

    s3fs.S3File._upload_chunk = upload_and_pause
"""


def check(trouble: str, folder: Path, store: ObjectStore, seconds: float) -> bool:
    url, log = f"s3://{BUCKET}/{trouble}", folder / "log"
    config = tiny_file(folder, SETTINGS | with_hooks(folder, PAUSE_IN_THE_UPLOAD) | {"checkpoint.folder": url})

    def start(*arguments: object) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-m", "torchtitan_like", *map(str, arguments)]
        with log.open("a") as file:
            return subprocess.Popen(command, env=os.environ | store.variables, cwd=CHECKOUT, stdout=file, stderr=file)

    job = start("train", config)
    wait_until((folder / "paused").exists, job)
    if trouble == "frozen":
        store.process.send_signal(signal.SIGSTOP)
    else:
        store.stop()
    (folder / "go").touch()
    began = time.monotonic()
    if trouble == "gone":
        status = job.wait()
        print(f"gone: exit status {status} after {time.monotonic() - began:.0f} s")
        print(log.read_text().splitlines()[-1], flush=True)
        store.start()
        job = start("train", config)
    else:
        time.sleep(seconds)
        store.process.send_signal(signal.SIGCONT) if trouble == "frozen" else store.start()
    status, waited = job.wait(), time.monotonic() - began
    is_whole = start("checkpoints", f"{url}/step-4", "--check").wait() == 0
    print(
        f"{trouble}: exit status {status} after {waited:.0f} s; step 4 is {'whole' if is_whole else 'LOST'}", flush=True
    )
    return status == 0 and is_whole


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("troubles", nargs="*", metavar="|".join(TROUBLES), default=TROUBLES)
    parser.add_argument("--seconds", type=float, default=120, help="how long the store is stopped or frozen")
    options = parser.parse_args()
    if not set(options.troubles) <= set(TROUBLES):
        parser.error(f"the troubles are {', '.join(TROUBLES)}")
    folder, passed = Path(tempfile.mkdtemp(prefix="outage-")), []
    print(f"The runs and their logs are in {folder}.", flush=True)
    with ObjectStore(folder / "store") as store:
        for trouble in options.troubles:
            (folder / trouble).mkdir()
            passed.append(check(trouble, folder / trouble, store, options.seconds))
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
