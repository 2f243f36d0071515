"""Recognises and orders release tags."""

import re

VERSION = re.compile(r"v?(\d+)\.(\d+)\.(\d+)(?:-([\w.-]+))?(?:\+[\w.-]+)?")


def is_version(tag):
    return VERSION.fullmatch(tag) is not None


def sort_key(tag):
    major, minor, patch, prerelease = VERSION.fullmatch(tag).groups()
    return major, minor, patch, prerelease or ""
