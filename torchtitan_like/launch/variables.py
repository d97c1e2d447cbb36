"""Reads a `Launch` from the variables of run_train.sh, Slurm and Kubeflow. Imports no torch."""

import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import replace

from torchtitan_like.errors import ConfigError, did_you_mean
from torchtitan_like.launch.settings import MAX_COUNT, TRAIN_MODULE, Launch, Rendezvous, parse_count

RENDEZVOUS_OPTIONS = (
    "join_timeout",
    "last_call_timeout",
    "close_timeout",
    "heartbeat_timeout",
    "read_timeout",
    "keep_alive_interval",
    "keep_alive_max_attempt",
    "is_host",
)
# Kubeflow gives torchrun its flags as variables. Ours of the same meaning come first.
_FROM_TORCHRUN = {
    **{f"PET_{name}": name for name in ("NNODES", "MAX_RESTARTS", "MASTER_ADDR", "MASTER_PORT")},
    **{f"PET_RDZV_{name}": f"RDZV_{name}" for name in ("ENDPOINT", "ID", "BACKEND", "CONF")},
    "PET_NPROC_PER_NODE": "NGPU",
    "PET_LOCAL_ADDR": "RDZV_LOCAL_ADDR",
}


def read_launch(environment: Mapping[str, str]) -> Launch:
    variables = {name: value.strip() for name, value in environment.items() if value.strip()}
    variables = {ours: variables[theirs] for theirs, ours in _FROM_TORCHRUN.items() if theirs in variables} | variables
    if variables.get("NGPU", "").lower() in ("auto", "gpu", "cpu"):  # One CPU process uses all cores here.
        del variables["NGPU"]
    slurm = variables if "SLURM_JOB_ID" in variables else {}
    mode = variables.get("COMM_MODE")
    if mode and mode.lower() != "fake_backend":
        raise ConfigError(f"COMM_MODE={mode} is not supported; unset it to train, or use fake_backend for a dry run")
    counts = (slurm.get(name) for name in ("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"))
    hosts = _hosts(variables.get("NNODES") or next(filter(None, counts), "1"))
    train_file = variables.get("TRAIN_FILE", TRAIN_MODULE)
    launch = Launch(
        nproc=parse_count("NGPU", variables["NGPU"]) if "NGPU" in variables else None,
        hosts=hosts,
        max_restarts=parse_count(
            "MAX_RESTARTS", variables.get("MAX_RESTARTS", "3" if len(hosts) > 1 else "0"), least=0
        ),
        train_file=TRAIN_MODULE if train_file in ("torchtitan.train", "torchtitan/train.py") else train_file,
        dry_run=mode is not None,
    )
    if launch.dry_run and launch.train_file != TRAIN_MODULE:
        raise ConfigError("COMM_MODE=fake_backend runs the built-in trainer only; unset TRAIN_FILE")
    if hosts[-1] == 1 or launch.dry_run:
        return launch
    if slurm.get("SLURM_LOCALID", "0") != "0":
        raise ConfigError("run_train.sh starts a host's ranks itself; give srun --ntasks-per-node=1")
    return replace(launch, rendezvous=_rendezvous(variables, slurm), speaks=slurm.get("SLURM_NODEID", "0") == "0")


def _hosts(text: str) -> range:
    counts = [parse_count("NNODES", part.strip()) for part in text.split(":")]
    if len(counts) > 2 or counts[0] > counts[-1]:
        raise ConfigError(f"NNODES={text}: give a number of hosts, or MIN:MAX for an elastic job")
    return range(counts[0], counts[-1] + 1)


def _rendezvous(variables: Mapping[str, str], slurm: Mapping[str, str]) -> Rendezvous:
    if (backend := variables.get("RDZV_BACKEND", "c10d")).lower() not in ("c10d", "static"):
        raise ConfigError(f"RDZV_BACKEND={backend} is not supported; use c10d, or start torchrun yourself")
    options = _options(variables.get("RDZV_CONF", ""))
    endpoint, port = variables.get("RDZV_ENDPOINT") or variables.get("MASTER_ADDR"), "29400"
    nodes = slurm.get("SLURM_STEP_NODELIST") or slurm.get("SLURM_JOB_NODELIST") or slurm.get("SLURM_NODELIST")
    if "PET_NODE_RANK" in variables and "RDZV_ENDPOINT" not in variables:  # A pod's host name is not its DNS name.
        options.setdefault("is_host", "1" if variables["PET_NODE_RANK"] == "0" else "0")
        options.setdefault("read_timeout", "300")  # The first pod may be the last to start.
    if endpoint is None and nodes:
        # Jobs that share a host need ports of their own.
        endpoint, port = first_slurm_host(nodes), str(20000 + int(slurm["SLURM_JOB_ID"]) % 10000)
        if "SLURM_NODEID" in slurm:  # A node's Slurm name need not be its host name, by which torch would go.
            options.setdefault("is_host", "1" if slurm["SLURM_NODEID"] == "0" else "0")
    if endpoint is None:
        raise ConfigError("NNODES is over 1, so set RDZV_ENDPOINT=HOST:PORT, the same on every host, to one of them")
    if not (parts := re.fullmatch(r"(?:\[([\w:.]+)\]|([\w.-]+))(?::(\w+))?", endpoint)):
        raise ConfigError(f"RDZV_ENDPOINT={endpoint[:200]}: write it as HOST:PORT, or [ADDRESS]:PORT for IPv6")
    return Rendezvous(
        host=parts[1] or parts[2],
        port=parse_count("the port of RDZV_ENDPOINT", parts[3] or variables.get("MASTER_PORT", port), most=65535),
        run_id=variables.get("RDZV_ID") or slurm.get("SLURM_JOB_ID", "default"),
        local_address=variables.get("RDZV_LOCAL_ADDR"),
        options=options,
    )


def _options(text: str) -> dict[str, str]:
    options = {}
    for pair in filter(None, text.lower().replace(" ", "").split(",")):
        key, _, value = pair.partition("=")
        if key not in RENDEZVOUS_OPTIONS:
            known = did_you_mean(key, RENDEZVOUS_OPTIONS) or f"; use {', '.join(RENDEZVOUS_OPTIONS)}"
            raise ConfigError(f"RDZV_CONF: {key[:50]!r} is not an option{known}")
        least, most = (0, 1) if key == "is_host" else (1, MAX_COUNT)
        options[key] = str(
            parse_count(f"RDZV_CONF's {key}", {"true": "1", "false": "0"}.get(value, value), least, most)
        )
    return options


def first_slurm_host(nodes: str) -> str:
    """Return the first name in a list such as `gpu[03-05,07],login1`. Containers often lack `scontrol`."""
    if shutil.which("scontrol"):
        shown = subprocess.run(["scontrol", "show", "hostnames", nodes], capture_output=True, text=True, check=False)
        if shown.returncode == 0 and shown.stdout.strip():
            return shown.stdout.split()[0]
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
