"""A save that the store refused goes to the dump folder's disk. The next launch sends it on to the store."""

import shutil
from collections import defaultdict

from torchtitan_like.checkpoint import catalog, retention
from torchtitan_like.checkpoint.manifest import MANIFEST, Manifest, read_manifest
from torchtitan_like.checkpoint.migrate import record_of
from torchtitan_like.checkpoint.record import RunRecord
from torchtitan_like.console import notice
from torchtitan_like.runtime.ranks import Ranks
from torchtitan_like.runtime.store import Location


def send_on(unsent: Location, root: Location, ranks: Ranks) -> None:
    """Send a waiting checkpoint to `root`. All ranks take part, since each host has only its own ranks' files."""
    if (manifest := ranks.first(lambda: _waiting(unsent, root))) is None:
        return
    name = f"step-{manifest.run.step}"
    here = [file.name for file in manifest.files if (unsent / name / file.name).size() == file.size]
    holders: dict[str, list[int]] = defaultdict(list)
    for rank, files in enumerate(ranks.gather(lambda: here)):
        for file in files:
            holders[file].append(rank)
    senders = ranks.first(lambda: {file: each[turn % len(each)] for turn, (file, each) in enumerate(holders.items())})
    if len(senders) < len(manifest.files):
        notice(f"{unsent / name} is not used: some of its files are on hosts that this job does not have.")
        return
    ranks.first(lambda: (root / name / catalog.SAVING).write(b""))

    def send() -> None:
        for file, rank in senders.items():
            if rank == ranks.rank:
                (unsent / name / file).copy(root / name / file)

    ranks.gather(send)
    ranks.first(lambda: (root / name / MANIFEST).write((unsent / name / MANIFEST).read()))
    ranks.first(lambda: (root / name / catalog.SAVING).remove())
    notice(f"Sent {unsent / name} on to {root}.")
    discard(unsent)


def discard(unsent: Location) -> None:
    shutil.rmtree(unsent.path, ignore_errors=True)


def _waiting(unsent: Location, root: Location) -> Manifest | None:
    """Return the manifest of the checkpoint that waits to be sent, unless the run has gone past it meanwhile."""
    folders = [folder for folder in catalog.step_folders(unsent) if (folder.location / MANIFEST).size()]
    if not folders:
        return None
    manifest, latest = read_manifest(folders[0].location), RunRecord.read(root)
    newest = retention.newest_state(root)
    if (newest and newest.step >= manifest.run.step) or (latest and latest.id != record_of(manifest.run).id):
        notice(f"{folders[0].location} is not needed any more, and may be deleted.")
        return None
    return manifest
