"""What the launchers of a job do once a signal has made its ranks save and stop.

A scheduler drains a host by sending SIGTERM to its launcher alone. An elastic job then goes on without that host.
"""

import json
import signal
import socket
import sys
from dataclasses import replace

import psutil

from torchtitan_like.launch.settings import Launch


class Stopped(Exception):
    """Raised to leave torch's loop after a stop, since that loop knows only success and failure."""

    def __init__(self, job_goes_on: bool = False, moved: Launch | None = None) -> None:
        self.job_goes_on = job_goes_on
        self.moved = moved
        """This host's launch at a new endpoint, if the one that kept the rendezvous has left."""


def parting_message(launch: Launch, received: int, makes_room: bool) -> str:
    """Return this host's message to the others: its signal, if it hosts the rendezvous, and where it could."""
    place = launch.rendezvous
    if place is None or len(launch.hosts) == 1:
        return json.dumps({"signal": received, "makes_room": makes_room})
    listening = {each.laddr.port for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}
    address = place.local_address or (place.host if place.host in ("localhost", "127.0.0.1") else socket.getfqdn())
    with socket.socket() as probe:
        probe.bind(("", 0))
        offer = [address, probe.getsockname()[1]]
    is_endpoint = place.port in listening
    return json.dumps({"signal": received, "makes_room": makes_room, "is_endpoint": is_endpoint, "offer": offer})


def only_makes_room(messages: list[str]) -> bool:
    """Tell whether the ranks have stopped to let a host join, and no launcher was told to stop."""
    said = [json.loads(each) for each in messages]
    return any(each["makes_room"] for each in said) and not any(each["signal"] for each in said)


def go_on_or_stop(launch: Launch, messages: list[str], host: int) -> None:
    """Raise `Stopped`, unless this host is to meet the others again at the same endpoint. All decide alike."""
    said = [json.loads(each) for each in messages]
    staying = [number for number, each in enumerate(said) if not each["signal"]]
    is_drained = {each["signal"] for each in said} == {0, signal.SIGTERM}
    if launch.rendezvous is None or len(launch.hosts) == 1 or not is_drained:
        raise Stopped
    moves = any(each["signal"] and each["is_endpoint"] for each in said)
    if moves and len(staying) < launch.hosts[0]:  # No new host would find them.
        raise Stopped
    if host not in staying:
        raise Stopped(job_goes_on=True)
    if launch.speaks:
        print(f"{len(said) - len(staying)} of {len(said)} hosts were drained; going on", file=sys.stderr, flush=True)
    if moves:
        address, port = said[staying[0]]["offer"]
        options = launch.rendezvous.options | {"is_host": "1" if host == staying[0] else "0"}
        place = replace(launch.rendezvous, host=address, port=port, options=options)
        raise Stopped(True, replace(launch, rendezvous=place, hosts=range(launch.hosts[0], len(staying) + 1)))
