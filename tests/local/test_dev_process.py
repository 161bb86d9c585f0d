"""What a process of `callmesh dev` reports about the service that it loads."""

import os
from contextlib import closing
from pathlib import Path

from callmesh.cli.dev.messages import Load
from callmesh.cli.dev.process import Process
from on_kafka.rig import until

SOURCE = """
import colorsys, os
from pathlib import Path
os.environ["SETTING_OF_A_LIBRARY"] = "on"
import wave

from callmesh import Capability, Service

Path("prompt.txt").read_text()
Path("count.txt").write_text(Path("count.txt").read_text() + "1")
service = Service("app")
service.agent(Capability("echo", str, str))(lambda ctx, text: text)
"""


def test_it_leaves_out_files_that_the_service_writes_and_libraries_that_it_configures(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name, text in ("app.py", SOURCE), ("prompt.txt", ""), ("count.txt", ""):
        Path(name).write_text(text)
    with closing(Process("app", os.environ)) as process:
        process.order(Load("app:service"))
        loaded = until(lambda: process.listen() or process.outcome)
    watched = {Path(path).name for path in process.files.keys() - process.written}
    assert watched == {"app.py", "prompt.txt"}
    assert {"app", "colorsys", "wave"} & {*loaded.libraries} == {"colorsys"}
