"""The gateway on this machine's loopback, for a program that runs outside the sandbox."""

from contextlib import suppress
from pathlib import Path

import anyio
from anyio.abc import ByteStream, SocketAttribute, TaskStatus

_CLOSED = (OSError, anyio.BrokenResourceError, anyio.ClosedResourceError)


async def forward(socket: Path, *, task_status: TaskStatus[int]) -> None:
    """Report a port, and pass its connections on to the socket until cancelled."""

    async def join(near: ByteStream) -> None:
        with suppress(*_CLOSED):
            async with near, await anyio.connect_unix(socket) as far, anyio.create_task_group() as both:
                both.start_soon(_copy, near, far, both.cancel_scope)
                both.start_soon(_copy, far, near, both.cancel_scope)

    async with await anyio.create_tcp_listener(local_host="127.0.0.1") as listener:
        task_status.started(listener.extra(SocketAttribute.local_port))
        await listener.serve(join)


async def _copy(source: ByteStream, target: ByteStream, both: anyio.CancelScope) -> None:
    with suppress(*_CLOSED):
        async for data in source:
            await target.send(data)
    both.cancel()
