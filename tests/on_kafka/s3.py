"""SeaweedFS, as a real S3 server on this machine."""

import json
import os
from contextlib import suppress

import httpx

from callmesh.local.processes import Child, free_port
from on_kafka.rig import until

_LOGIN = {"AWS_ACCESS_KEY_ID": "callmesh-test", "AWS_SECRET_ACCESS_KEY": "not-a-real-secret"}
_PORTS = [
    f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
]


class S3:
    """`env` is what a process needs to use it."""

    def __init__(self, folder):
        self._folder, self._ports = folder, {name: free_port() for name in _PORTS}
        folder.mkdir()
        login = dict(zip(("accessKey", "secretKey"), _LOGIN.values(), strict=True))
        identity = {
            "name": "test",
            "credentials": [login],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        self._address = f"http://127.0.0.1:{self._ports['s3.port']}"
        self.env = _LOGIN | {
            "AWS_ENDPOINT": self._address,
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "CALLMESH_BLOBS": "s3://blobs/callmesh",
        }

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.server.kill()

    def start(self):
        command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
        command += [f"-dir={self._folder}", f"-s3.config={self._folder / 's3.json'}"]
        command += ["-master.volumeSizeLimitMB=1024", "-volume.max=100", "-s3.port.iceberg=0"]
        command += ["-master.telemetry=false", "-master.raftHashicorp"]
        command += [f"-{name}={port}" for name, port in self._ports.items()]
        self.server = Child(command, name="weed", env=os.environ, log=self._folder / "weed.log")
        until(self._has_bucket, "SeaweedFS")

    def _has_bucket(self):
        assert self.server.poll() is None, self.server.log_tail()
        filer = f"http://127.0.0.1:{self._ports['filer.port']}"
        with suppress(httpx.HTTPError):
            written = httpx.put(f"{filer}/buckets/blobs/ready", content=os.urandom(100_000))
            return written.is_success and httpx.get(self._address).status_code == 403
        return False
