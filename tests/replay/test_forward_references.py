"""Since Python 3.14, an annotation may name a class that is defined later, without quotes."""

import sys
import textwrap
import types

import pytest

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="It needs Python 3.14.")

PROGRAM = """
    from dataclasses import dataclass
    from typing import TYPE_CHECKING

    from harness import Agent, Entity, step, tool, workflow
    from harness.testing import ScriptedModel, call

    if TYPE_CHECKING:
        from elsewhere import Unseen

    @step
    async def price(order: Order, hint: Unseen | None = None) -> Receipt:
        return Receipt(order)

    @workflow
    async def buy(order: Order, hint: Unseen | None = None) -> Receipt:
        return await price(order)

    def is_large(order: Order, unused: Unseen = None) -> bool:
        return order.count > 10

    @tool(approval=is_large)
    def place(order: Order) -> Unseen:
        return f"{type(order).__name__} of {order.count}"

    def evolve(state: int, order: Order) -> int:
        return state + order.count

    def decide(state: int, order: Order) -> list[Unseen]:
        return [order]

    @dataclass
    class Receipt:
        order: Order
        note: Unseen | None = None

    @dataclass
    class Order:
        count: int

    model = ScriptedModel(call("place", order={"count": 2}), "ok")
    clerk = Agent("clerk", model=model, tools=[place])
    stock = Entity("stock", initial=0, events=[Order], decide=decide, evolve=evolve)
"""


async def test_every_kind_of_definition_takes_them(runtime, monkeypatch):
    app = types.ModuleType("forward_app")
    monkeypatch.setitem(sys.modules, app.__name__, app)
    exec(textwrap.dedent(PROGRAM), vars(app))
    async with runtime(app.buy, app.clerk, app.stock) as running:
        run = await running.start(app.buy, app.Order(1))
        assert await run.result(30) == app.Receipt(app.Order(1))
        session = await running.session(app.clerk)
        await (await session.send("go")).result(30)
        assert (await session.messages())[2].tool_results[0].content == "Order of 2"
        stock = await running.entity(app.stock, "s")
        await stock.execute(app.Order(3))
        assert await stock.state() == 3
