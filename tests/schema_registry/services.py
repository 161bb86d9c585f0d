"""A workflow for each format, and one on plain JSON."""

import os

from pydantic import BaseModel, SecretStr, create_model

from callmesh import Capability, Service, TerminalError, Topic


class Order(BaseModel):
    id: str
    count: int = 1
    pin: SecretStr | None = None


class Receipt(BaseModel):
    id: str
    earlier: list[str]


Notice = create_model("Notice", id=str, **({"rush": (bool, False)} if os.getenv("MENDED") else {}))
shop = Service("shop")


def declare(kind):
    name = kind or "plain"
    notices = Topic(f"{{namespace}}.{name}.notices", format=kind, schema=kind and Notice)

    @shop.workflow(
        Capability(f"take-{name}", Order, Receipt),
        input=Topic(f"{{namespace}}.{name}.orders", format=kind),
        output=Topic(f"{{namespace}}.{name}.receipts", format=kind),
        publishes=[notices],
        key=lambda _: "all",
    )
    async def take(ctx, order):
        if order.id == "fail":
            raise TerminalError("out of stock")
        ctx.publish(notices, {"id": order.id} | ({"rush": True} if order.id == "rush" else {}))
        earlier = ctx.memory.get("ids", [])
        ctx.memory["ids"] = [*earlier, order.id][-3:]
        return Receipt(id=order.id, earlier=earlier)


for each in "avro", "protobuf", "json-schema", None:
    declare(each)
