"""What a model costs and how much it can read: from the endpoints file, else from genai-prices' bundled data."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

from msgspec import Struct

from termyard.engine.models.endpoints import Prices, Route
from termyard.store.events import Usage


class Tariff(Struct, frozen=True):
    price: Callable[[Usage], float] | None = None
    context_window: int | None = None

    def cost(self, usage: Usage) -> float | None:
        # Every request has input, so a count of zero means that the server reported nothing.
        return self.price(usage) if self.price and usage.input_tokens else None


def tariff_of(route: Route) -> Tariff:
    published = Tariff() if route.prices and route.context_window else _published(route)
    price = partial(_stated_cost, route.prices) if route.prices else published.price
    return Tariff(price, route.context_window or published.context_window)


def _stated_cost(prices: Prices, usage: Usage) -> float:
    read, written = usage.cache_read_tokens, usage.cache_write_tokens
    return (
        (usage.input_tokens - read - written) * prices.input
        + read * (prices.input if prices.cache_read is None else prices.cache_read)
        + written * (prices.input if prices.cache_write is None else prices.cache_write)
        + usage.output_tokens * prices.output
    ) / 1e6


def _published(route: Route) -> Tariff:
    import genai_prices

    def quote(url: str, usage: Usage) -> genai_prices.types.PriceCalculation:
        counts = genai_prices.Usage(
            input_tokens=usage.input_tokens,
            output_tokens=usage.output_tokens,
            cache_read_tokens=usage.cache_read_tokens,
            cache_write_tokens=usage.cache_write_tokens,
        )
        return genai_prices.calc_price(counts, route.model, provider_api_url=url)

    def price(url: str, usage: Usage) -> float:
        return float(quote(url, usage).total_price)

    for url in filter(None, (route.base_url, route.vendor_url)):
        with suppress(LookupError):
            sample = quote(url, Usage(1000, 1000))
            # The data lists some models without prices, which it then sums to zero.
            return Tariff(partial(price, url) if sample.total_price else None, sample.model.context_window)
    return Tariff()
