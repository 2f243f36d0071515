"""Saves the text transcripts and metadata of publicly listed recordings. It never asks for a cast or an image."""

import json
import os
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from itertools import count
from pathlib import Path

from termyard.forge.recordings.model import INFO, TRANSCRIPT, Collected
from termyard.forge.recordings.pages import Markup
from termyard.forge.recordings.visitor import Unavailable, Visitor, visit
from termyard.store.errors import InputError

# The first two are old addresses, which new servers still answer.
LISTINGS = {
    "recent": "/explore/public",
    "featured": "/explore/featured",
    "popular": "/explore/recordings/popular",
}
INDEX = "index.jsonl"


async def collect(
    server: str, out: Path, listing: str, limit: int, delay: float, on_saved: Callable[[str], None]
) -> Collected:
    if listing not in LISTINGS:
        raise InputError(f"--listing must be one of {', '.join(LISTINGS)}.")
    if limit < 1:
        raise InputError("--limit must be at least 1.")
    result = Collected()
    try:
        async with visit(server, delay) as visitor:
            if any(not str(it.get("url")).startswith(f"{visitor.server}/a/") for it in _saved(out)):
                raise InputError(f"{out} holds recordings from elsewhere. Give each server its own --out.")
            out.mkdir(parents=True, exist_ok=True)
            try:
                await _walk(visitor, out, LISTINGS[listing], limit, result, on_saved)
            except Unavailable as error:
                result.stopped = str(error)
            finally:
                (out / INDEX).write_text("".join(f"{json.dumps(it)}\n" for it in _saved(out)))
    except OSError as error:
        raise InputError(f"{out}: {error.strerror}. Name a folder that can be written with --out.") from None
    return result


async def _walk(
    visitor: Visitor, out: Path, listing: str, limit: int, result: Collected, on_saved: Callable[[str], None]
) -> None:
    await visitor.read_robots()
    async with aclosing(_listed(visitor, listing)) as listed:
        async for number, duration in listed:
            if (out / number).exists():
                result.already.append(number)
            elif problem := await _save(visitor, out, number, duration):
                result.skipped[number] = problem
            else:
                result.saved.append(number)
                on_saved(number)
            if len(result.saved) + len(result.already) + len(result.skipped) >= limit:
                return


async def _listed(visitor: Visitor, listing: str) -> AsyncGenerator[tuple[str, str | None], None]:
    seen: set[str] = set()
    for number in count(1):
        page = await visitor.get(listing if number == 1 else f"{listing}?page={number}")
        if page.problem and number == 1:
            raise InputError(
                f"{visitor.server}{listing}: {page.problem}. Name an asciinema server that allows it."
            )
        if page.problem:
            raise Unavailable(f"page {number} of the listing: {page.problem}")
        markup = Markup(page.body)
        fresh = [item for item in markup.listed.items() if item[0] not in seen]
        seen.update(markup.listed)
        for item in fresh:
            yield item
        if not fresh or not markup.has_next:
            return


async def _save(visitor: Visitor, out: Path, number: str, duration: str | None) -> str | None:
    """Why the recording was not saved, or None."""
    if not visitor.allows(f"/a/{number}.txt"):
        return "robots.txt bars it"
    page = await visitor.get(f"/a/{number}")
    if page.problem:
        return page.problem
    markup = Markup(page.body)
    if "noindex" in markup.meta.get("robots", "").lower():
        return "it is not public"
    transcript = await visitor.get(f"/a/{number}.txt")
    if transcript.problem or transcript.content_type != "text/plain":
        return transcript.problem or "the server gives no text transcript"
    info = {
        "id": number,
        "url": f"{visitor.server}/a/{number}",
        "title": markup.meta.get("og:title"),
        "description": markup.texts.get("description"),
        "author": markup.author,
        "submit_time": markup.time,
        "duration": duration,
        "environment": markup.texts.get("env-info"),
    }
    # The folder appears whole or not at all, so one that exists needs no second look.
    partial = out / f".{number}.partial"
    partial.mkdir(exist_ok=True)
    (partial / INFO).write_text(json.dumps(info, indent=2) + "\n")
    (partial / TRANSCRIPT).write_bytes(transcript.body)
    os.replace(partial, out / number)
    return None


def _saved(out: Path) -> list[dict[str, object]]:
    found = []
    for file in sorted(out.glob(f"[0-9]*/{INFO}")):
        try:
            found.append({**json.loads(file.read_bytes())})
        except (ValueError, TypeError, RecursionError):
            raise InputError(f"{file} is not a JSON object. Delete its folder to fetch it again.") from None
    return found
