"""Histograms for what happens several times in every call.

The client library's own take a lock and a dozen calls for each observation. These are written only
from the event loop, so they need neither.
"""

from bisect import bisect_left
from collections import defaultdict
from itertools import accumulate

from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 15, 60, 300, 3600, 86_400)
_BOUNDS = [*map(floatToGoString, BUCKETS), "+Inf"]


class Series:
    __slots__ = "counts", "total"

    def __init__(self) -> None:
        self.counts = [0] * len(_BOUNDS)
        self.total = 0.0

    def observe(self, seconds: float) -> None:
        """Less than zero comes of two clocks, and counts as zero."""
        self.counts[bisect_left(BUCKETS, seconds)] += 1
        if seconds > 0:
            self.total += seconds


class Durations:
    def __init__(self, name: str, text: str, labels: list[str]) -> None:
        self.series: defaultdict[tuple[str, ...], Series] = defaultdict(Series)
        self._name, self._text, self._labels = f"callmesh_{name}_seconds", text, labels

    def family(self) -> HistogramMetricFamily:
        family = HistogramMetricFamily(self._name, self._text, labels=self._labels)
        for labels, series in list(self.series.items()):
            buckets = list(zip(_BOUNDS, accumulate(series.counts), strict=True))
            family.add_metric(labels, buckets, series.total)
        return family
