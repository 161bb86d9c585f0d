"""Workflows that pass one value between subjects, and through runs that have none."""

from pydantic import BaseModel

from callmesh import Capability, Service


class Parcel(BaseModel):
    who: str
    text: str
    to: str = ""


hold, hand_on, route, reroute, mirror = (
    Capability(name, Parcel, Parcel) for name in ("hold", "hand_on", "route", "reroute", "mirror")
)
depot = Service("depot")


@depot.workflow(hold, subject=lambda parcel: parcel.to or parcel.who)
async def hold_until_told(ctx, parcel):
    await ctx.receive("go")
    return parcel


@depot.workflow(hand_on, subject=lambda parcel: parcel.who)
async def hand_to_another(ctx, parcel):
    ctx.start(hold, parcel, detach=True, id="handed on")
    return parcel


@depot.workflow(mirror, subject=lambda parcel: parcel.who)
async def give_back(ctx, parcel):
    return parcel


@depot.workflow(reroute, subject=lambda _: None)
async def pass_down(ctx, parcel):
    return await ctx.call(mirror, parcel)


@depot.workflow(route, key=lambda _: "one", subject=lambda _: None)
async def remember_and_pass_down(ctx, parcel):
    ctx.memory["log"] = ctx.memory.get("log", "-" * 1_000_000) + "+"
    await ctx.call(reroute, parcel)
    return Parcel(who="", text=ctx.memory["log"].lstrip("-"))
