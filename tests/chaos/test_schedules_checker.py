import pytest

from chaos import schedules

TICKS = [f"s0@1970-01-01T00:00:{second:02}Z" for second in range(2, 30, 5)]
ODD = "s0@1970-01-01T00:00:03Z"


@pytest.mark.parametrize(
    ("requests", "results", "faults"),
    [
        (TICKS, TICKS, {}),
        (TICKS[1:], TICKS[1:], {"lost": 1}),
        ([], [], {"lost": 6}),
        ([*TICKS, TICKS[2]], TICKS, {"doubled": 1}),
        ([*TICKS, ODD], [*TICKS, ODD], {"off the timetable": 1}),
        (TICKS, TICKS[1:], {"without one result": 1}),
        (TICKS, [*TICKS, TICKS[2]], {"without one result": 1}),
    ],
)
def test_each_kind_of_fault_is_found(monkeypatch, requests, results, faults):
    monkeypatch.setattr(schedules, "PERIODS", {"s0": 5})
    assert +schedules.faults_in(requests, results, first=0, last=30) == faults
