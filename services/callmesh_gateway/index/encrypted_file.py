"""The index's file when the mesh has a key ring. SQLCipher encrypts each page, in the WAL too.

SQLCipher leaves a file's first 16 bytes, its salt, in clear. Ours say that the file is an index,
and under which key. Otherwise an index under another key would look like any stranger's file, and
could not safely be deleted.
"""

import hashlib
from pathlib import Path
from sqlite3 import Connection

_MAGIC = b"callmesh"
SALT_BYTES = 16


def salt_for(key: bytes) -> bytes:
    return (_MAGIC + hashlib.sha256(key).digest())[:SALT_BYTES]


def is_an_index(salt: bytes) -> bool:
    return salt.startswith(_MAGIC)


def connect(path: Path, key: bytes, timeout: float) -> Connection:
    import sqlcipher3  # here, so that a gateway without a ring does not load it

    db: Connection = sqlcipher3.connect(str(path), timeout=timeout)
    db.row_factory = sqlcipher3.Row
    # In this form the key is used as it is, and not stretched as a password would be.
    db.execute(f"PRAGMA key = \"x'{key.hex()}{salt_for(key).hex()}'\"")
    # What SQLite sorts in a temporary file is not encrypted. So no query may sort without a bound.
    db.execute("PRAGMA temp_store = MEMORY")
    db.execute("PRAGMA secure_delete = ON")
    return db


def driver_error() -> type[Exception]:
    import sqlcipher3

    error: type[Exception] = sqlcipher3.Error
    return error
