"""Posts through the OpenAI or the Anthropic SDK, whose clients have the same shape."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import aiohttp
import httpx2

from termyard.engine.harness import Reply
from termyard.engine.models.faults import connection_fault, http_fault
from termyard.engine.models.payloads import Json, encode, read_reply
from termyard.engine.models.provider import Request


def client_settings(sdk: ModuleType, base_url: str, key: str) -> dict[str, Any]:
    # Zero lifts the cap on connections. None would leave aiohttp's default of 100.
    limits = httpx2.Limits(max_connections=0, keepalive_expiry=15)
    return {
        "base_url": base_url,
        "api_key": key,
        "max_retries": 0,
        "timeout": None,
        "http_client": sdk.DefaultAioHttpClient(limits=limits, timeout=None),
    }


@dataclass(frozen=True)
class SdkProvider:
    sdk: ModuleType
    client: Any
    path: str
    write: Callable[[Request], Json]
    parse: Callable[[Json, Request], Reply]

    async def complete(self, request: Request) -> Reply:
        # Bytes in and out: the typed methods walk the whole conversation in Python on every call.
        content = encode(self.write(request))
        try:
            response = await self.client.post(self.path, content=content, cast_to=httpx2.Response)
        except self.sdk.APIStatusError as error:
            raise http_fault(error.status_code, error.response.text, error.response.headers) from None
        except (self.sdk.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError, OSError) as error:
            raise connection_fault(error.__cause__ or error) from None
        return read_reply(response.content, request, self.parse)

    async def aclose(self) -> None:
        await self.client.close()
