"""Spaces starts evenly. Each worker takes its partitions' part of a rate, and asks no other."""

# Ticks are coarse, so a rate may catch up on this much of the past.
RATE_SLACK_SECONDS = 0.1


def next_start_after(was_due: float | None, now: float, own_rate: float) -> float:
    return max(now if was_due is None else was_due, now - RATE_SLACK_SECONDS) + 1 / own_rate
