"""Chooses the broker of `callmesh dev`, and the folder in which its data is kept."""

import os
from pathlib import Path

from callmesh.cli.output import say
from callmesh.errors import SetupError
from callmesh.launch import BLOBS, Launcher, is_listening
from callmesh.local import data_dir as folders

_DEFAULT = Path(".callmesh")
_STORES = "state"
_NOT_OURS = "--clean empties only a broker that `callmesh dev` starts"


def start_broker(launcher: Launcher, port: int, chosen: Path | None, *, clean: bool) -> Path | None:
    """Starts one, unless one is named or already listens. Returns the folder that is kept."""
    if launcher.settings.brokers_given:
        if clean:
            raise SetupError(f"{_NOT_OURS}: name no broker, or choose a new --namespace")
        return None
    folder = chosen or _DEFAULT
    # First, as this waits for the broker of a killed `dev`, which listens a little longer.
    is_taken = folders.is_in_use(folder)
    if is_taken and (clean or chosen):
        raise SetupError(
            f"another `callmesh dev` or broker is using {folder.absolute()}: stop it, "
            "or give this one its own --data-dir and --port"
        )
    if clean and is_listening(port):
        raise SetupError(f"{_NOT_OURS}, and port {port} is in use: stop what listens there")
    is_read_only = not folder.exists() and not os.access(".", os.W_OK)
    if chosen is None and (is_listening(port) or is_taken or is_read_only):
        if not is_listening(port):
            why = "is in use" if is_taken else "cannot be made"
            say(f"{folder.absolute()} {why}, so nothing is kept: choose a --data-dir")
        launcher.start_broker(port)
        return None

    if clean:
        folders.empty(folder, BLOBS, _STORES)
    if folders.has_data(folder):
        say(f"Going on with the data in {folder}. --clean starts without it.")
    else:
        say(f"Starting clean. Data is kept in {folder}.")
    launcher.start_broker(port, folder, stores=folder.absolute() / _STORES)
    if chosen is None:
        (folder / ".gitignore").write_text("*\n")
    return folder
