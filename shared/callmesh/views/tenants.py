"""Each tenant's work for the capabilities that have `fair_by`, over all workers."""

from collections.abc import Iterable

from callmesh.protocol.reports import Standing, TenantLoad


def tenants_of(standings: Iterable[Standing]) -> list[TenantLoad]:
    """By capability, and then those with the most waiting first."""
    totals: dict[tuple[str, str], TenantLoad] = {}
    # A worker answers for each of its partitions, and each answer covers them all.
    for standing in {each.worker: each for each in standings}.values():
        for load in standing.tenants:
            if (total := totals.get((load.capability, load.tenant))) is None:
                totals[load.capability, load.tenant] = load.model_copy()
            else:
                total.running += load.running
                total.waiting += load.waiting
                total.is_limited |= load.is_limited
                total.is_exact &= load.is_exact
    return sorted(totals.values(), key=lambda t: (t.capability, -t.waiting, -t.running, t.tenant))
