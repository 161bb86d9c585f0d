"""An agent of each framework, and one of our own, in one service."""

import os
from functools import partial

from callmesh import Capability, Service
from own_agents.builders import FRAMEWORKS, note
from own_agents.parts import KEYED, Said

service, url = Service("own"), os.environ["TEST_MODEL_URL"]
for name, framework in FRAMEWORKS.items():
    framework.adapter.serve(service, Capability(name, Said, str), framework.build(url), **KEYED)


@service.agent(Capability("plain", list[str], str))
async def plain(ctx, points):
    for point in points:
        await ctx.step(point, partial(note, url, point))
    return "done"
