"""Counts what an agent's models use, and stops the agent once its caller's budget is spent.

The frameworks decide what a model is sent, so a call cannot be priced beforehand. The budget is
checked before each call, and so can be passed by the calls that are under way.
"""

import threading
from contextlib import suppress

import genai_prices

from callmesh.agent_context import AgentContext
from callmesh.errors import OverBudget, TerminalError

_MILLION = 1_000_000
_BYTES_IN_A_USUAL_TOKEN = 4


class Meter:
    """Any thread may use it. `price` is in US dollars, for a million tokens in and out."""

    def __init__(self, ctx: AgentContext, price: tuple[float, float] | None) -> None:
        self._known = 0  # the part of the framework's own total that has been charged
        self._ctx = ctx
        self._price = price
        self._usd_per_token = 0.0
        self._unpriced: str | None = None
        self._lock = threading.Lock()

    def check(self) -> None:
        allowed, spent = self._ctx.allowance, self._ctx._usage
        for name, most in ("tokens", allowed.tokens), ("usd", allowed.usd):
            if most is not None and spent.get(name, 0) >= most:
                raise OverBudget(f"the budget's {name} ran out")
        if self._unpriced and allowed.usd is not None and allowed.tokens is None:
            raise TerminalError(
                f"a usd budget cannot limit the model {self._unpriced}, because its price is not "
                "known: give serve() price=(IN, OUT) for a million tokens, or the budget tokens="
            )

    def charge(
        self, model: str | None, tokens_in: int, tokens_out: int, *, cached: int = 0
    ) -> None:
        usd = self._cost(model or "", tokens_in, tokens_out, cached)
        with self._lock:
            self._usd_per_token = usd / max(tokens_in + tokens_out, 1)
            self._ctx.spend(tokens=tokens_in + tokens_out, usd=usd)

    def charge_unreported(self, model: str | None, sent: object, received: object) -> None:
        """Some servers give no usage, above all in a stream. A budget must hold there too."""
        sizes = [
            len(str(each).encode()) // _BYTES_IN_A_USUAL_TOKEN + 1 for each in (sent, received)
        ]
        self.charge(model, *sizes)

    def note_known(self, tokens: int) -> None:
        """For each model step, replayed or not, since the framework adds both to its total."""
        self._known += tokens

    def catch_up(self, total: int) -> None:
        """With the framework's own total, which has the agents that tools have run."""
        with self._lock:
            if (more := total - self._known) > 0:
                self._known = total
                self._ctx.spend(tokens=more, usd=more * self._usd_per_token)

    def _cost(self, model: str, tokens_in: int, tokens_out: int, cached: int) -> float:
        if self._price is not None:
            return (tokens_in * self._price[0] + tokens_out * self._price[1]) / _MILLION
        usage = genai_prices.Usage(
            input_tokens=tokens_in, output_tokens=tokens_out, cache_read_tokens=cached or None
        )
        with suppress(LookupError, ValueError):
            return float(genai_prices.calc_price(usage, model).total_price)
        self._unpriced = model or "of this agent"
        return 0.0
