"""Queues a message for the band's chat. The phone sends the queue when it is next online."""

from pathlib import Path


def send(token, text):
    if not token:
        raise SystemExit("The chat needs a bot token.")
    with Path(__file__).with_name("outbox.txt").open("a") as outbox:
        print(text, file=outbox)
