"""Schedules, from the copies of their rows. Those are the only rows that are about no run."""

from sqlite3 import Connection

from callmesh.views.schedules import ScheduleView, all_schedules
from callmesh_gateway.index.database import skipping_the_unreadable


def every_schedule(db: Connection) -> list[ScheduleView]:
    """While a resize moves a row, there can be two copies of it, and either will do."""
    views: dict[tuple[str, str], ScheduleView] = {}
    query = "SELECT service, part, key, body FROM rows WHERE run_id IS NULL"
    for service, part, key, body in db.execute(query):
        with skipping_the_unreadable(key):
            views |= {
                (view.name, service): view for view in all_schedules(service, part, {key: body})
            }
    return [views[name] for name in sorted(views)]
