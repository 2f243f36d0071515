"""What the engine, the launcher and its children send each other: a word, a value and descriptors."""

import os
import pickle
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

_INLINE_BYTES = 32 << 10


class Message(NamedTuple):
    word: bytes
    """Empty once the other end has closed."""
    body: bytes
    """The pickled value. If that is large, it is in the first descriptor instead."""
    descriptors: list[int]

    def take(self) -> Any:
        """The value. What remains in `descriptors` is what was sent with it."""
        if self.body:
            return pickle.loads(self.body)
        with open(self.descriptors.pop(0), "rb") as stream:
            return pickle.load(stream)

    def close(self) -> None:
        while self.descriptors:
            os.close(self.descriptors.pop())


def send(connection: socket.socket, word: bytes, value: object, descriptors: Sequence[int]) -> None:
    if len(body := pickle.dumps(value)) <= _INLINE_BYTES:
        socket.send_fds(connection, [word, b" ", body], descriptors)
        return
    with open(os.memfd_create("termyard"), "wb") as stream:
        stream.write(body)
        stream.seek(0)
        socket.send_fds(connection, [word], [stream.fileno(), *descriptors])


def receive(connection: socket.socket) -> Message:
    data, descriptors, _, _ = socket.recv_fds(connection, _INLINE_BYTES + 16, 8)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    word, _, body = data.partition(b" ")
    return Message(word, body, descriptors)
