"""Finds a service from `module:name`."""

import importlib.util
import sys
from pathlib import Path

from callmesh.errors import SetupError
from callmesh.service import Service


def module_of(target: str) -> str:
    path = target.rpartition(":")[0]
    return path.removesuffix(".py").removeprefix("./").replace("/", ".")


def check_target(target: str) -> None:
    """Raises for the mistakes that show without running any of the user's code."""
    module_name = module_of(target)
    if not target.rpartition(":")[2] or not all(module_name.split(".")):
        raise SetupError(f"{target!r} must be MODULE:SERVICE, such as app:supervisor")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, here)
    package = module_name.partition(".")[0]
    if package not in sys.modules and not importlib.util.find_spec(package):
        raise _no_module(module_name)


def load_service(target: str) -> Service:
    """The module may be in the working directory, and may be written as a path."""
    check_target(target)
    module_name, name = module_of(target), target.rpartition(":")[2]
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name is None or not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module is there, and one of its own imports is not
        raise _no_module(module_name) from None
    service = getattr(module, name, None)
    if not isinstance(service, Service):
        found = [name for name, value in vars(module).items() if isinstance(value, Service)]
        has = f"its services are {', '.join(found)}" if found else "it has none"
        raise SetupError(f"{name} is not a Service in {module_name}: {has}")
    if not (service._agents or service._workflows or service._resources):
        raise SetupError(f"service {service.name} has no agent or workflow")
    return service


def _no_module(name: str) -> SetupError:
    return SetupError(f"no module {name} is installed, or in {Path.cwd()}")
