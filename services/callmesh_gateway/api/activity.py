"""Who has done what, and what became of it."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import BaseModel

from callmesh_gateway.api.common import Limit, Mesh, Text, Who
from callmesh_gateway.outcomes import Action

router = APIRouter(tags=["people"])


class Me(BaseModel):
    name: str
    role: Literal["read", "operator"]
    namespace: str


@router.get("/me")
async def who_am_i(mesh: Mesh, user: Who) -> Me:
    return Me(name=user.name, role=user.role, namespace=mesh.settings.namespace)


@router.get("/audit")
async def list_actions(
    mesh: Mesh,
    subject: Text = None,
    key: Annotated[str | None, Query(max_length=1024, description="An Idempotency-Key")] = None,
    action: Text = None,
    before: Annotated[int, Query(ge=0, lt=2**63, description="A `position`")] = 2**62,
    limit: Limit = 100,
) -> list[Action]:
    """Who has asked any gateway to do what, newest first, and how each stands."""
    wanted = {"subject": subject, "key": key, "action": action}
    return await mesh.read(lambda db: mesh.outcomes.newest(db, limit, before, **wanted))
