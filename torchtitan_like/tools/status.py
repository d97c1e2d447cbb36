"""What a run is doing, from any machine that sees its dump folder or its checkpoint folder."""

from datetime import timedelta

from torchtitan_like.console import printable
from torchtitan_like.errors import ConfigError
from torchtitan_like.runtime import live
from torchtitan_like.runtime.retry import RetryBudget
from torchtitan_like.runtime.store import Location

_RETRY_SECONDS = 10  # Somebody is waiting for the answer.


def find_job(place: str) -> tuple[Location, live.Status | None]:
    """Find the live job and the folder in which it shows. It may run on another machine, with another dump folder."""
    folder = _folder_of(place)
    if job := live.live_job(folder):
        return folder, job
    root = _root_of(folder)
    return (root, job) if root != folder and (job := live.live_job(root)) else (folder, None)


def status_of(place: str) -> live.Status:
    with RetryBudget(_RETRY_SECONDS).applied():
        folder, job = find_job(place)
        return job or _of_ended(folder)


def send_request(place: str, kind: str) -> live.Status:
    folder, job = find_job(place)
    if job is None:
        raise ConfigError(f"{place} has no live job to ask; it is {_of_ended(folder).state}")
    if kind not in job.accepts:
        key = "validation.enable" if kind == "validate" else "checkpoint.enable"
        raise ConfigError(f"the job cannot {kind}, since it was started with {key} = false")
    live.request(folder, job, kind)
    return job


def _folder_of(place: str) -> Location:
    """Go up from a checkpoint or a checkpoint folder to the folder that holds the run's status."""
    given = Location.at(place)
    if not given.names():
        raise ConfigError(f"{given} is not a folder, or is empty; give a run's dump folder or its checkpoint.folder")
    root = given.parent if given.name.startswith("step-") else given
    around = [root, root.parent] if root.is_local and "run_record.json" in root.names() else [root]
    return next((each for each in around if {live.LIVE, live.STATUS} & {*each.names()}), given)


def _root_of(folder: Location) -> Location:
    from torchtitan_like.checkpoint import catalog  # It imports torch, which a live job's status does not wait for.

    try:
        return catalog.locate(str(folder))[0] if folder.is_local else folder
    except ConfigError:  # Another run has the checkpoint folder now.
        return folder


def _of_ended(folder: Location) -> live.Status:
    from torchtitan_like.checkpoint import catalog, retention
    from torchtitan_like.checkpoint.run_folder import finished_step

    root = _root_of(folder)
    newest = retention.newest_state(root)
    written = (live.read_status(each / name) for each in (folder, root) for name in (live.STATUS, live.LIVE))
    if status := max(filter(None, written), key=lambda each: each.time, default=None):
        if status.state == "running":
            status.state, status.reason = "failed", "its process gave no reason, so it was probably killed"
    elif newest or catalog.stored_config(folder):  # An earlier release's run, or an average.
        config = newest.config if newest else catalog.stored_config(folder)
        step = finished_step(folder) or (newest.step if newest else 0)
        steps, health = config.get("training", {}).get("steps"), newest.health.verdict if newest else None
        status = live.Status(state="stopped", step=step, steps=steps, health=health)
        if health == "diverged":
            status.state = "failed"
        elif step >= (steps or 0):
            status.state = "finished"
    else:
        raise ConfigError(f"{folder} holds no run; give a run's dump folder or its checkpoint.folder")
    status.last_checkpoint = newest.step if newest else None
    status.step = max(status.step, status.last_checkpoint or 0)
    status.seconds_left = None
    return status


def as_text(status: live.Status) -> str:
    rows = {
        "state": status.state + (f" ({status.reason})" if status.reason else ""),
        "step": f"{status.step:,} of {status.steps or 0:,}",
        "rate": status.steps_per_second
        and f"{status.steps_per_second:.3g} steps/s, {status.tokens_per_second or 0:,.0f} tokens/s",
        "time left": status.seconds_left and str(timedelta(seconds=round(status.seconds_left))),
        "health": status.health,
        "last checkpoint": "none" if status.last_checkpoint is None else f"step {status.last_checkpoint:,}",
        **{f"rank {each.rank}": f"process {each.pid} on {each.host}" for each in status.ranks},
    }
    return "\n".join(printable(f"{name:<16} {value}", keep="") for name, value in rows.items() if value)
