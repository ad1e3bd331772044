"""Prices and window sizes, from the data that ships with genai-prices."""

import re
from functools import cache
from typing import TYPE_CHECKING

from sprag.core.messages import Usage

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, Provider


@cache
def _find(model: str, url: str) -> "tuple[Provider, ModelInfo] | None":
    """Look among the models of the provider at this address; failing that, go by the name, as for a proxy."""
    from genai_prices.data_snapshot import get_snapshot

    cloud = "aws" if re.search(r"^([a-z-]+\.)?anthropic\.", model) else None
    for provider, address in ((None, url or None), (cloud, None)):
        try:
            return get_snapshot().find_provider_model(model, None, provider, address)
        except LookupError:
            continue
    return None


def cost(model: str, url: str, usage: Usage) -> float | None:
    import genai_prices

    if not (found := _find(model, url)):
        return None
    provider, info = found
    tokens = genai_prices.Usage(
        input_tokens=max(usage.input_tokens, usage.cache_read_tokens + usage.cache_write_tokens),
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
    )
    # An entry with no prices adds up to zero, which would be a guess.
    return float(info.calc_price(tokens, provider).total_price) or None


def window(model: str, url: str) -> int | None:
    found = _find(model, url)
    return found[1].context_window if found else None
