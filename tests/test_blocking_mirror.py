"""`BlockingClient` and its handle offer exactly what `Client` and `Handle` do."""

import inspect
import re
from inspect import Parameter
from typing import get_args, get_overloads, get_type_hints
from unittest.mock import Mock, create_autospec, sentinel

import pytest

from callmesh import BlockingClient, BlockingHandle, Client, Handle

MIRRORS = {Client: BlockingClient, Handle: BlockingHandle}


def public(value):
    return {name for name in dir(value) if not name.startswith("_")}


METHODS = [
    pytest.param(original, name, id=f"{original.__name__}.{name}")
    for original in MIRRORS
    for name in sorted(public(original))
    if inspect.isfunction(getattr(original, name))
]


def plain(hint):
    return re.sub(r"callmesh\.(\w*client|handle)\.(Blocking)?|Async(?=Iterator)", "", str(hint))


def shape(function):
    """Its parameters and result, with `**options` spelled out."""
    hints, found = get_type_hints(function), {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is Parameter.VAR_KEYWORD:
            options = get_type_hints(*get_args(hints[name]))
            found |= {key: (Parameter.KEYWORD_ONLY, plain(hint)) for key, hint in options.items()}
        else:
            found[name] = parameter.kind, plain(hints.get(name))
    positions = [name for name, (kind, _) in found.items() if kind is not Parameter.KEYWORD_ONLY]
    return found, positions, plain(hints["return"])


def defaults(function):
    return {name: each.default for name, each in inspect.signature(function).parameters.items()}


def test_they_have_the_same_names():
    assert public(BlockingClient()) == public(Client()) | {"close"}
    assert public(BlockingClient().handle("a")) == public(Client().handle("a"))


@pytest.mark.parametrize(("original", "name"), [*METHODS, (Client, "__init__")])
def test_a_method_has_the_same_parameters_types_and_defaults(original, name):
    ours, theirs = getattr(MIRRORS[original], name), getattr(original, name)
    assert shape(ours) == shape(theirs)
    assert [*map(shape, get_overloads(ours))] == [*map(shape, get_overloads(theirs))]
    assert defaults(ours).items() - {("options", Parameter.empty)} <= defaults(theirs).items()


@pytest.mark.parametrize(("original", "name"), METHODS)
def test_a_method_hands_on_every_argument(original, name):
    inner = create_autospec(original, instance=True)
    target = Mock(return_value=Mock())
    setattr(inner, name, target)
    thread = Mock(client=inner, run=Mock(return_value=None))
    blocking = object.__new__(MIRRORS[original])
    blocking._run = lambda method: method(inner)
    blocking._unconnected, blocking._on = inner, lambda _: inner
    blocking._client = Mock(_usable_thread=lambda: thread)

    signature = inspect.signature(getattr(original, name))
    given = {key: getattr(sentinel, key) for key in signature.parameters if key != "self"}
    if inspect.isgenerator(result := getattr(blocking, name)(**given)):
        list(result)
    handed = signature.bind(None, *target.call_args.args, **target.call_args.kwargs).arguments
    assert handed == {"self": None, **given}
