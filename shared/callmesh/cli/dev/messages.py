"""What `callmesh dev` and its child processes tell each other."""

from dataclasses import dataclass

from callmesh.cli.dev.files import Stamp

# To a child, after the names of the libraries to import.


@dataclass(frozen=True)
class Load:
    target: str


@dataclass(frozen=True)
class Serve:
    """Follows `Loaded`. The child becomes `callmesh ARGUMENTS`."""

    arguments: list[str]


@dataclass(frozen=True)
class Check:
    target: str
    service: str


# From a child.


@dataclass(frozen=True)
class Started:
    """It is ready to read the names of the libraries, which may not fit the socket's buffer."""


@dataclass(frozen=True)
class Read:
    """One of the user's files. The stamp is taken before reading, so no edit is missed."""

    path: str
    stamp: Stamp


@dataclass(frozen=True)
class Wrote:
    """The service changes this file itself, so a change to it is not an edit."""

    path: str


@dataclass(frozen=True)
class Loaded:
    service: str
    example: str | None  # a capability to suggest calling
    has_workflows: bool
    libraries: list[str]


@dataclass(frozen=True)
class Failed:
    summary: str
    details: str = ""
    is_usage: bool = False  # the target or a setting is wrong, and not the code


@dataclass(frozen=True)
class Checked:
    """By capability and run id: why each open run does not fit the code, or None if it does."""

    problems: dict[tuple[str, str], str | None]


Outcome = Loaded | Failed | Checked
