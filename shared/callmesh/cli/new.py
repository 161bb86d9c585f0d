"""`callmesh new`."""

import keyword
import re
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from string import Template

import click

from callmesh.cli.output import say
from callmesh.errors import SetupError

# As Kubernetes would have it too, once "_" is "-".
_NAME = re.compile(r"[a-z](?:[a-z0-9_-]{0,38}[a-z0-9])?")


@click.command()
@click.argument("name")
def new(name: str) -> None:
    """Write a working service, with a test and a Dockerfile, into a new folder NAME."""
    if not _NAME.fullmatch(name):
        raise SetupError("NAME must be a letter, then up to 39 of a to z, digits, '-' and '_'")
    folder, module = Path(name), name.replace("-", "_")
    if folder.exists():
        raise SetupError(f"{folder} exists already: choose another name")
    if name in ("client", "operator", "provisioner", "gateway", "provision"):
        raise SetupError(f"callmesh has its own {name}: choose another name")
    if keyword.iskeyword(module) or find_spec(module):
        raise SetupError(f"{module} means something else to Python: choose another name")
    sources = {f"{module}.py": "service.py", f"test_{module}.py": "test.py"}
    try:
        folder.mkdir()
        for target, source in (sources | {"Dockerfile": "Dockerfile"}).items():
            text = files("callmesh.cli").joinpath("starter", f"{source}.txt").read_text()
            (folder / target).write_text(Template(text).substitute(name=name, module=module))
        (folder / ".gitignore").write_text(".callmesh/\n__pycache__/\n")
    except OSError as error:
        raise SetupError(f"cannot write {folder}: {error.strerror}") from None
    say(f"Wrote {folder}/. Next:")
    say(f"  cd {name} && pytest")
    say(f"  callmesh dev {module}:service")
    say(f"""  callmesh call {name}.summarise '"Hello there"'    (in another terminal)""")
