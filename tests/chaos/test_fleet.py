import logging

from callmesh.cli.logs import _Lines
from chaos.fleet import unexpected_errors


def logged(message, error=None):
    trace = error and (type(error), error, error.__traceback__)
    record = logging.makeLogRecord({"msg": message, "exc_info": trace})
    return _Lines().format(record) + "\n"


def test_only_a_worker_that_gives_up_with_a_traceback_met_an_unexpected_error():
    try:
        raise KeyError(3)
    except KeyError as caught:
        error = caught
    expected = logged("starting afresh: the store is damaged") + logged("a call failed", error)
    assert unexpected_errors(expected) == []
    unexpected = logged("starting afresh: 3", error) + logged("stopping: two\nlines", error)
    assert unexpected_errors(expected + unexpected) == ["3", "two"]
