"""The shop's backend: its data, and the tools that it offers as a worker.

RUNBUS_WORKER_KEY=... python examples/shop/backend.py https://agents.example.com
"""

import sys
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from runbus.tools import ToolContext, ToolError, tool
from runbus.worker import Worker

PRICES = {"kettle": 4500, "teapot": 2800, "espresso machine": 39_900}


@dataclass
class Order:
    id: str
    owner: str
    items: dict[str, int]
    cents: int
    address: str
    refunds: dict[str, int] = field(default_factory=dict)
    """Cents, by the idempotency key of the call that refunded them."""


class Shop:
    """Stands in for a database and a payment provider."""

    def __init__(self) -> None:
        self.carts = defaultdict(Counter)
        self.orders: dict[str, Order] = {}
        self.payouts: dict[str, int] = {}

    def total(self, owner: str) -> int:
        return sum(PRICES[product] * quantity for product, quantity in self.carts[owner].items())

    async def pay_back(self, cents: int, idempotency_key: str) -> None:
        """Like a real provider, it pays once for each key."""
        self.payouts.setdefault(idempotency_key, cents)


@tool(safety="read")
async def search(query: str) -> dict[str, int]:
    """Find products and their prices. An empty query lists them all."""
    return {product: cents for product, cents in PRICES.items() if query.lower() in product}


@tool(safety="write")
async def add_to_cart(ctx: ToolContext, product: str, quantity: Annotated[int, Meta(ge=1, le=20)] = 1) -> dict:
    """Put a product in the customer's cart."""
    if product not in PRICES:
        raise ToolError("There is no such product. Search first.")
    ctx.deps.carts[ctx.owner][product] += quantity
    return {"cart": ctx.deps.carts[ctx.owner], "cents": ctx.deps.total(ctx.owner)}


@tool(safety="write")
async def checkout(ctx: ToolContext, cents: Annotated[int, "The cart's total, which the customer approves."]) -> Order:
    """Pay for the cart and have it delivered."""
    shop = ctx.deps
    if not (total := shop.total(ctx.owner)) or cents != total:
        raise ToolError(f"The cart's total is {total} cents.")
    order = Order(f"A{len(shop.orders) + 1}", ctx.owner, shop.carts.pop(ctx.owner), total, ctx.profile["address"])
    shop.orders[order.id] = order
    return order


@tool(safety="read")
async def list_orders(ctx: ToolContext) -> list[Order]:
    """The customer's own orders."""
    return [order for order in ctx.deps.orders.values() if order.owner == ctx.owner]


@tool(safety="write", idempotent=True)
async def refund(ctx: ToolContext, order_id: str, cents: Annotated[int, Meta(gt=0)]) -> str:
    """Refund all or part of one of the customer's orders."""
    # An approval shows that the customer wants this. Whether they are entitled to it is for the shop to check.
    order = ctx.deps.orders.get(order_id)
    if order is None or order.owner != ctx.owner:
        raise ToolError("The customer has no such order.")
    left = order.cents - sum(paid for key, paid in order.refunds.items() if key != ctx.idempotency_key)
    if cents > left:
        raise ToolError(f"At most {left} cents of this order can be refunded.")
    order.refunds[ctx.idempotency_key] = cents  # before paying, so that two refunds at once cannot both pass
    await ctx.deps.pay_back(cents, ctx.idempotency_key)
    return f"Refunded {cents} cents."


@tool(safety="destructive")
async def delete_account(ctx: ToolContext) -> None:
    """Delete the customer's account and orders."""
    ctx.deps.orders = {name: order for name, order in ctx.deps.orders.items() if order.owner != ctx.owner}


TOOLS = [search, add_to_cart, checkout, list_orders, refund, delete_account]

if __name__ == "__main__":
    Worker(sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8080", tools=TOOLS, deps=Shop()).run()
