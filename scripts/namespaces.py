"""Several hosts on one machine: network namespaces with addresses of their own, joined by a bridge.

It needs root and iproute2. The bridge has a namespace of its own, so the machine's own network is left as it is.

    with hosts(2) as (first, second):
        process = first.start(["./run_train.sh"], env=...)   # Reachable at `first.address`.
        second.set_link(up=False)
"""

import os
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

INTERFACE = "eth0"


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, command: Sequence[Any]) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *map(str, command)]

    def start(self, command: Sequence[Any], **options: Any) -> subprocess.Popen[Any]:
        """`options` are `subprocess.Popen`'s."""
        return subprocess.Popen(self.command(command), **options)

    def set_link(self, up: bool) -> None:
        """While it is down, packets are dropped, and the other hosts are told nothing."""
        _ip("-n", self.namespace, "link", "set", INTERFACE, "up" if up else "down")

    def lose(self) -> None:
        """As in a power cut: the link goes first, so that no connection is closed in good order."""
        self.set_link(up=False)
        _end_processes(self.namespace)


def are_possible() -> bool:
    """Whether this process may make namespaces."""
    with suppress(subprocess.CalledProcessError), ExitStack() as stack:
        return shutil.which("ip") is not None and bool(_namespace(stack, "trial"))
    return False


@contextmanager
def hosts(count: int) -> Iterator[list[Host]]:
    """At the end, whatever still runs on them is killed."""
    with ExitStack() as stack:
        switch, made = _namespace(stack, "switch"), []
        _ip("-n", switch, "link", "add", "switch0", "up", "type", "bridge")
        for number in range(1, count + 1):
            host, port = Host(_namespace(stack, f"host{number}"), f"10.77.0.{number}"), f"port{number}"
            _ip("-n", switch, "link", "add", port, "type", "veth", "peer", INTERFACE, "netns", host.namespace)
            _ip("-n", switch, "link", "set", port, "master", "switch0", "up")
            _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", INTERFACE)
            _ip("-n", host.namespace, "link", "set", "lo", "up")
            host.set_link(up=True)
            made.append(host)
        yield made


def _namespace(stack: ExitStack, role: str) -> str:
    name = f"titan-{os.urandom(4).hex()}-{role}"
    _ip("netns", "add", name)
    stack.callback(_ip, "netns", "delete", name)
    stack.callback(_end_processes, name)
    return name


def _end_processes(namespace: str) -> None:
    for process in _ip("netns", "pids", namespace).split():
        with suppress(ProcessLookupError):
            os.kill(int(process), signal.SIGKILL)


def _ip(*arguments: str) -> str:
    return subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True).stdout
