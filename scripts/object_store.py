"""A real S3 server for the checks: SeaweedFS, whose `weed` is on conda-forge."""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

BUCKET = "my-bucket"
_MAKE_BUCKET = f"import s3fs; s3 = s3fs.S3FileSystem(); s3.makedirs('{BUCKET}', True); s3.pipe('{BUCKET}/ready', b'1')"


class ObjectStore:
    """It keeps its files and its ports when it is stopped and started again. `prefix` may lead into a namespace."""

    def __init__(self, folder: Path, address: str = "127.0.0.1", prefix: Sequence[str] = ()) -> None:
        folder.mkdir()
        keys = {"accessKey": "dummy", "secretKey": "dummy"}
        identity = {"name": "check", "credentials": [keys], "actions": ["Admin", "Read", "List", "Write"]}
        (folder / "keys.json").write_text(json.dumps({"identities": [identity]}))
        parts = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
        with ExitStack() as stack:
            ports = [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in parts]
        self._command = [*prefix, "weed", "server", "-s3", f"-dir={folder}", f"-ip={address}", "-s3.port.iceberg=0"]
        self._command += [f"-s3.config={folder}/keys.json", "-master.volumeSizeLimitMB=512", "-master.telemetry=false"]
        self._command += [f"-{part}={port}" for part, port in zip(parts, ports, strict=True)]
        self._folder, self._prefix = folder, prefix
        self.variables = {"AWS_ENDPOINT_URL": f"http://{address}:{ports[0]}", "AWS_EC2_METADATA_DISABLED": "true"}
        self.variables |= {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "no_proxy": address}

    def start(self) -> None:
        with (self._folder / "log").open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=subprocess.STDOUT, cwd=self._folder)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> "ObjectStore":
        self.start()
        for _ in range(60):
            time.sleep(2)
            command = [*self._prefix, sys.executable, "-c", _MAKE_BUCKET]
            if subprocess.run(command, env=self.variables, capture_output=True, check=False).returncode == 0:
                return self
        self.stop()
        raise RuntimeError(f"the store did not start; see {self._folder / 'log'}")

    def __exit__(self, *_: object) -> None:
        self.stop()
