"""A rank's connection to our launcher, over which it sends heartbeats and reports. This module imports no torch."""

import atexit
import json
import os
import socket
import threading
import time
from contextlib import suppress
from functools import cache
from typing import Any

CONNECTION = "TORCHTITAN_LIKE_CONNECTION"
"""This variable holds the socket's descriptor and inode. The inode shows whether a process really has that socket."""


def describe(connection: socket.socket) -> str:
    """Return the value of the variable `CONNECTION` for a rank that inherits this socket."""
    return f"{connection.fileno()}:{os.fstat(connection.fileno()).st_ino}"


@cache
def launcher_connection() -> socket.socket | None:
    """Return None if our launcher did not start this process."""
    with suppress(KeyError, OSError):
        descriptor, inode = map(int, os.environ[CONNECTION].split(":"))
        if os.fstat(descriptor).st_ino == inode:
            return socket.socket(fileno=os.dup(descriptor))
    return None


def report(**fields: Any) -> None:
    """Send one line of JSON, or an empty line as a heartbeat. It never waits, since the launcher may be suspended."""
    if connection := launcher_connection():
        line = json.dumps(fields) if fields else ""
        with suppress(OSError):
            connection.send(f"{line}\n".encode(), socket.MSG_DONTWAIT)


@cache
def start(timeout: float) -> None:
    """Beat ten times in each `timeout`, which is how long the launcher lets this rank be silent."""

    def beat() -> None:
        while True:
            time.sleep(timeout / 10)
            report()

    if launcher_connection():
        report(timeout=timeout)
        atexit.register(report, is_leaving=True)  # Python ends its threads before the process has ended.
        threading.Thread(target=beat, name="heartbeat", daemon=True).start()
