"""scripts/train.k8s.yaml against Kubernetes' published schema, and its container's command in network namespaces.

    pip install kubernetes-validate
    python scripts/check_kubernetes.py

It needs root, iproute2 and SeaweedFS's `weed`. Two pods train, and one is evicted. Two new pods, with empty volumes,
must go on from the store, and end with the whole log of one unbroken process.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import kubernetes_validate
import yaml

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from scripts import namespaces
from scripts.object_store import ObjectStore
from tests.launch.jobs import CHECKOUT, wait_until, with_hooks
from tests.tiny import SETTINGS, write_corpus
from torchtitan_like import Trainer, load_config
from torchtitan_like.metrics import read_records

VERSIONS = ("1.31", "1.35")
SMALL = SETTINGS | {"training.steps": 8, "training.exact": True, "training.local_batch_size": 2}
PAUSE = """
def before_step(self, trainer):
    if trainer.step == 4 and not (HERE / "go").exists():
        (HERE / f"paused-{RANK}").touch()
        while not (HERE / "go").exists():
            time.sleep(0.1)
"""


def start_pod(
    container: dict[str, Any],
    hosts: list[namespaces.Host],
    index: int,
    pod: Path,
    flags: list[str],
    secret: dict[str, str],
) -> subprocess.Popen[bytes]:
    """What the kubelet and the cluster's DNS would do. The volumes are folders beside `pod`, and in it."""
    pod.mkdir()

    def mounted(text: str) -> str:
        text = text.replace("/scratch", str(pod)).replace("/config", str(pod.parent))
        return text.replace("pretrain-0.pretrain", hosts[0].address)

    fields = {"status.podIP": hosts[index].address}
    fields["metadata.annotations['batch.kubernetes.io/job-completion-index']"] = str(index)
    variables = {name: os.environ[name] for name in ("PATH", "PYTHONPATH", "OMP_NUM_THREADS") if name in os.environ}
    for entry in container["env"]:
        value = entry.get("value") or fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
        variables[entry["name"]] = mounted(value)
    with (pod / "log").open("w") as log:
        command = [*map(mounted, container["command"]), *flags]
        return hosts[index].start(command, env=variables | secret, stdout=log, stderr=log)


def main() -> int:
    objects = list(yaml.safe_load_all((CHECKOUT / "scripts/train.k8s.yaml").read_text()))
    for version in VERSIONS:
        for each in objects:
            kubernetes_validate.validate(each, version, strict=True)
    print(f"The manifest fits the schemas of Kubernetes {' and '.join(VERSIONS)}.")

    folder, container = Path(tempfile.mkdtemp(prefix="pods-")), objects[-1]["spec"]["template"]["spec"]["containers"][0]
    print(f"The pods' volumes and logs are in {folder}.", flush=True)
    (folder / "run.toml").write_text(objects[0]["data"]["run.toml"])
    settings = SMALL | {"training.dataset_path": str(write_corpus(folder / "corpus.jsonl"))}
    alone = settings | {"job.dump_folder": str(folder / "alone"), "checkpoint.folder": "checkpoint"}
    Trainer(load_config(folder / "run.toml", alone)).train()
    flags = [f"--{key}={value}" for key, value in settings.items()]
    flags.append(f"--job.imports={with_hooks(folder, PAUSE)['job.imports'][0]}")

    with namespaces.hosts(3) as hosts, ObjectStore(folder / "store", hosts[2].address, hosts[2].command([])) as store:
        pods = [start_pod(container, hosts, index, folder / f"old-{index}", flags, store.variables) for index in (0, 1)]
        wait_until(lambda: len(list(folder.glob("paused-*"))) == 2, pods[0])
        pods[1].send_signal(signal.SIGTERM)
        time.sleep(1)  # The launcher passes it on.
        (folder / "go").touch()
        evicted = [pod.wait() for pod in pods]
        pods = [start_pod(container, hosts, index, folder / f"new-{index}", flags, store.variables) for index in (0, 1)]
        finished = [pod.wait() for pod in pods]
    logs = [
        read_records(file.parent) for file in (folder / "alone/metrics.jsonl", *folder.glob("new-*/run/metrics.jsonl"))
    ]
    expected, actual = ([record["fingerprint"] for record in log] for log in logs)
    verdict = "the same" if actual == expected else "DIFFERENT"
    print(f"Exit statuses: {evicted} after the eviction, then {finished}. The fingerprints are {verdict}.")
    return int((evicted, finished, actual) != ([75, 75], [0, 0], expected))


if __name__ == "__main__":
    sys.exit(main())
