"""One namespace's objects in the blob store, through obstore. Every call blocks."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from callmesh.errors import SetupError, StoreDown
from callmesh.protocol.values import clip

_VARIABLES_OF = {"file": "", "s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}
_CHUNK_BYTES = 2**20
_PARTS_AT_ONCE = 3  # of 5 MiB each
# Our callers do the waiting, without holding a thread.
_RETRIES = {"max_retries": 1, "retry_timeout": timedelta(seconds=5)}
# obstore's own limit is 30 s for a whole request, which a big value on a slow link would pass.
_TIMEOUTS = {"timeout": "15min", "read_timeout": "30s"}
_CLIENT_OPTIONS = (*_TIMEOUTS, "connect_timeout", "allow_http", "proxy_url", "proxy_excludes")
_PROBE = "probe"
_UNFINISHED = "*#[0-9]*"  # as obstore names a file while it writes it


class Missing(Exception):
    """The store answers, and has no such object."""


class Listed(NamedTuple):
    path: str
    size: int
    written_at: float


class Bucket:
    def __init__(self, url: str, namespace: str) -> None:
        self.url = url
        self._prefix = f"{namespace}/"
        self._folder = _folder_in(url)
        self._opened: Any = None

    def prepare(self) -> None:
        """Makes a folder that is not there. Later, its absence means that it is not mounted."""
        if self._folder:
            with self._asking():
                self._folder.mkdir(0o700, parents=True, exist_ok=True)

    def put(self, path: str, content: bytes | Iterable[bytes]) -> None:
        with self._asking():
            self._store.put(self._prefix + path, content, max_concurrency=_PARTS_AT_ONCE)
            if self._folder:  # Kafka is about to name it, so it must outlast a power cut
                file = self._folder / self._prefix / path
                for each in file, file.parent:
                    _sync(each)

    def get(self, path: str) -> bytes:
        return b"".join(self.stream(path))

    def stream(self, path: str) -> Iterator[bytes]:
        for _ in range(2):  # the store may have come up between its answer and the check
            if (found := self._find(path)) is not None:
                break
            self._check_that_it_keeps()
        else:
            raise Missing
        with self._asking():
            for chunk in found.stream(_CHUNK_BYTES):
                yield bytes(chunk)

    def list(self, folder: str) -> Iterator[Listed]:
        found = None
        with self._asking():
            for page in self._store.list(self._prefix + folder, chunk_size=1000):
                for found in page:
                    path = found["path"].removeprefix(self._prefix)
                    yield Listed(path, found["size"], found["last_modified"].timestamp())
        if found is None:
            self._check_that_it_keeps()

    def delete(self, path: str) -> None:
        with self._asking(), suppress(FileNotFoundError):
            self._store.delete(self._prefix + path)

    def delete_unfinished(self, before: float) -> None:
        """What a writer that was killed has left in a folder, where no listing shows it."""
        for file in (self._folder / self._prefix).rglob(_UNFINISHED) if self._folder else ():
            with suppress(FileNotFoundError):
                if file.stat().st_mtime < before:
                    file.unlink()

    def _find(self, path: str) -> Any:
        with self._asking(), suppress(FileNotFoundError):
            return self._store.get(self._prefix + path)
        return None

    def _check_that_it_keeps(self) -> None:
        """A server that is stopping or starting can say of every object that it is not there."""
        if not self._folder and self._find(_PROBE) is None:
            self.put(_PROBE, b"")
            if self._find(_PROBE) is None:
                raise StoreDown(f"the blob store {self.url} is down: it loses what it is given")

    @property
    def _store(self) -> Any:
        if self._folder and not self._folder.is_dir():
            raise StoreDown(f"the blob store {self.url} is down: there is no such folder")
        if self._opened is None:
            from obstore import store  # here, so that a mesh without one does not load it

            if self._folder:
                self._opened = store.LocalStore(self._folder, automatic_cleanup=True)
            else:
                options: Any = {"retry_config": _RETRIES, "client_options": _options(self.url)}
                self._opened = store.from_url(self.url, **options)
        return self._opened

    @contextmanager
    def _asking(self) -> Iterator[None]:
        from obstore.exceptions import BaseError

        try:
            yield
        except (BaseError, OSError) as error:
            why = str(error).partition("\n\nDebug source")[0]
            why = clip(" ".join(why.split()), 400)
            raise StoreDown(f"the blob store {self.url} is down, or refuses us: {why}") from None


def _folder_in(url: str) -> Path | None:
    parts = urlsplit(url)
    if parts.scheme not in _VARIABLES_OF or not (parts.netloc or parts.path):
        raise SetupError(
            "CALLMESH_BLOBS must be a URL such as file:///var/lib/blobs, s3://bucket/folder, "
            f"gs://… or az://…, not {url!r}"
        )
    if parts.scheme != "file":
        if parts.password:
            raise SetupError("CALLMESH_BLOBS must hold no login: give it in the store's variables")
        return None
    if parts.netloc not in ("", "localhost") or not parts.path.startswith("/"):
        raise SetupError(f"CALLMESH_BLOBS needs a folder's whole path, as in file:///var: {url!r}")
    return Path(unquote(parts.path))


def _options(url: str) -> dict[str, str]:
    """Once it is given any of these, obstore no longer takes the others from the environment."""
    prefix = _VARIABLES_OF[urlsplit(url).scheme]
    given = {name: os.environ.get(prefix + name.upper()) for name in _CLIENT_OPTIONS}
    return _TIMEOUTS | {name: value for name, value in given.items() if value}


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
