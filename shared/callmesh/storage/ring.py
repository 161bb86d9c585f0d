"""The key ring: a file of keys, one of which encrypts all that is written now.

The cipher is AES-256-GCM-SIV (RFC 8452). Many processes share a key and cannot agree on nonces. One
that repeats, as after a fork, gives plain GCM's key away. Here it shows only that two values match.
"""

import base64
import hmac
import itertools
import json
import os
import secrets
import tempfile
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, Field

from callmesh.errors import SetupError
from callmesh.protocol.values import explain

KEY_BYTES = 32
ID_LENGTH = 24  # of a ring key or a data key, in hexadecimal digits
_NONCE_BYTES = 12


class Altered(Exception):
    """The bytes are not what this key encrypted."""


class Key:
    __slots__ = ("_cipher", "_nonces", "id")

    def __init__(self, key_id: str, secret: bytes) -> None:
        # Here, so that a mesh without encryption does not load the library.
        from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV

        self.id = key_id
        self._cipher = AESGCMSIV(secret)
        # Counted from a random start. Asking the system for each would switch threads each time.
        # The start's top bit is clear, so that the count never overflows.
        self._nonces = itertools.count(secrets.randbits(8 * _NONCE_BYTES - 1))

    def encrypt(self, clear: bytes, context: bytes) -> bytes:
        nonce = next(self._nonces).to_bytes(_NONCE_BYTES)
        return nonce + self._cipher.encrypt(nonce, clear, context)

    def decrypt(self, sealed: bytes, context: bytes) -> bytes:
        try:
            return self._cipher.decrypt(sealed[:_NONCE_BYTES], sealed[_NONCE_BYTES:], context)
        except Exception:  # a wrong tag, or too few bytes for one
            raise Altered from None


def key_id_in(data: bytes) -> str:
    if len(data) != ID_LENGTH or data.strip(b"0123456789abcdef"):
        raise Altered
    return data.decode()


def _check_secret(text: str) -> str:
    if len(base64.b64decode(text, validate=True)) != KEY_BYTES:
        raise ValueError(f"it must be {KEY_BYTES} bytes in base64")
    return text


_Secret = Annotated[str, AfterValidator(_check_secret), Field(repr=False)]


def _new_secret() -> str:
    return base64.b64encode(secrets.token_bytes(KEY_BYTES)).decode()


def _keyed(secret: bytes, purpose: str, text: str = "") -> str:
    return hmac.digest(secret, f"{purpose}:{text}".encode(), "sha256").hex()[:ID_LENGTH]


class StoredKey(BaseModel):
    made: datetime
    secret: _Secret

    @property
    def id(self) -> str:
        """It follows from the secret, so a wrong key is an unknown one, and never a bad record."""
        return _keyed(base64.b64decode(self.secret), "id")


class RingFile(BaseModel):
    v: Literal[1] = 1
    naming: _Secret = Field(description="Keys the digests that name runs and subjects, for good")
    current: str
    keys: list[StoredKey]

    @classmethod
    def new(cls) -> "RingFile":
        ring = cls(naming=_new_secret(), current="", keys=[])
        ring.current = ring.add_key()
        return ring

    @classmethod
    def read(cls, path: Path) -> "RingFile":
        try:
            ring = cls.model_validate(json.loads(path.read_bytes()))
        except OSError as error:
            raise SetupError(f"cannot read the key ring {path}: {error.strerror}") from None
        except ValueError as error:
            why = "it is not text" if isinstance(error, UnicodeError) else explain(error)
            raise SetupError(f"{path} is not a key ring from `callmesh keys new`: {why}") from None
        if ring.current not in (key.id for key in ring.keys):
            raise SetupError(f"the key ring {path} lacks its current key: restore it from a backup")
        return ring

    def add_key(self) -> str:
        now = datetime.now(UTC).replace(microsecond=0)
        self.keys.append(StoredKey(made=now, secret=_new_secret()))
        return self.keys[-1].id

    def write(self, path: Path) -> None:
        """Whole or not at all, since half a ring would lose all that it has encrypted."""
        path = path.resolve()
        try:
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
                file.write(self.model_dump_json(indent=2).encode() + b"\n")
                file.flush()
                os.fsync(file.fileno())
            if path.exists():
                Path(file.name).chmod(path.stat().st_mode)
            Path(file.name).replace(path)
        except OSError as error:
            raise SetupError(f"cannot write the key ring {path}: {error.strerror}") from None


class Ring:
    """Safe to use from any thread."""

    def __init__(self, path: str) -> None:
        self.path = Path(path).expanduser()
        file = RingFile.read(self.path)
        self._keys = _keys_of(file)
        self._naming = base64.b64decode(file.naming)
        self.current = self._keys[file.current]
        self._secret = next(base64.b64decode(k.secret) for k in file.keys if k.id == file.current)
        self.id = _keyed(self._naming, "ring")  # the same after any rotation

    def key(self, key_id: str) -> Key:
        """A key that was added to the file since it was read counts too."""
        if key_id not in self._keys:
            self._keys = self._keys | _keys_of(RingFile.read(self.path))
        if key_id not in self._keys:
            raise SetupError(
                f"the mesh holds data under key {key_id}, which the ring {self.path} lacks: "
                "set CALLMESH_KEYS to the latest copy of this mesh's ring"
            )
        return self._keys[key_id]

    def digest(self, purpose: str, text: str) -> str:
        """Names the text. Without the ring, nobody can test a guess at the text against it."""
        return _keyed(self._naming, purpose, text)

    def derive(self, purpose: str) -> bytes:
        """A 256-bit key for a cache that has its own cipher. It changes with the current key."""
        return hmac.digest(self._secret, f"derived:{purpose}".encode(), "sha256")


def _keys_of(file: RingFile) -> dict[str, Key]:
    return {key.id: Key(key.id, base64.b64decode(key.secret)) for key in file.keys}


def needs_ring(what: str) -> SetupError:
    return SetupError(f"{what} is encrypted: set CALLMESH_KEYS to the path of its key ring")
