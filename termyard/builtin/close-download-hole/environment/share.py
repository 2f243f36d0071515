"""Answers download requests, whose targets look like /files/price-list.txt."""

import os
from urllib.parse import unquote, urlsplit

PREFIX = "/files/"
NOT_FOUND = 404, b"not found"


def respond(root, target):
    """The status and the body."""
    path = urlsplit(target).path
    if not path.startswith(PREFIX) or "../" in path:
        return NOT_FOUND
    file = os.path.join(root, unquote(path.removeprefix(PREFIX)))
    if not os.path.isfile(file):
        return NOT_FOUND
    with open(file, "rb") as content:
        return 200, content.read()
