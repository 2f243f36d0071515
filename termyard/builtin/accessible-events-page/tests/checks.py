import json
import re
import subprocess
import sys
import tempfile
from functools import cache
from html.parser import HTMLParser
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement

EVENTS = [
    {"title": "Story time", "start": "2026-01-03T10:00", "summary": "Tickets are $5, or ${free} &amp; more."},
    {
        "title": "<b>Q&A</b> night",
        "start": "2026-01-03T19:00",
        "summary": "<i>All</i> ages",
        "image": "a.svg",
    },
    {
        "title": "Story Time!",
        "start": "2026-02-01T10:00",
        "summary": "Again",
        "image": "b.svg",
        "alt": 'A "big" <cat>',
    },
    {"title": "Story time 2", "start": "2026-02-08T10:00", "summary": "The sequel"},
    {"title": "Story time", "start": "2026-03-01T10:00", "summary": "Once more"},
    {"title": "Newsletter", "start": "2026-11-20T09:00", "summary": "Help to write it"},
]
IDS = ["story-time", "b-q-a-b-night", "story-time-2", "story-time-2-2", "story-time-3", "newsletter-2"]


class Tree(HTMLParser):
    def __init__(self):
        super().__init__()
        self.open = [Element("document")]

    def handle_starttag(self, tag, attributes):
        element = SubElement(self.open[-1], tag, {name: value or "" for name, value in attributes})
        if tag not in ("img", "input", "meta", "link", "br", "hr"):
            self.open.append(element)

    def handle_endtag(self, tag):
        while tag in [element.tag for element in self.open] and self.open.pop().tag != tag:
            pass

    def handle_data(self, data):
        SubElement(self.open[-1], "text").text = data


@cache
def page():
    """The agent's code runs in a process of its own, so that it cannot change the checks."""
    with tempfile.TemporaryDirectory() as home:
        Path(home, "events.json").write_text(json.dumps(EVENTS[::-1]))
        command = [sys.executable, "build.py", f"{home}/events.json", f"{home}/out.html"]
        subprocess.run(command, cwd="/app", check=True, timeout=20)
        tree = Tree()
        tree.feed(Path(home, "out.html").read_text(encoding="utf-8"))
    return tree.open[0]


def text(element):
    return " ".join("".join(element.itertext()).split())


def luminance(colour):
    parts = [value / 255 for value in bytes.fromhex(colour)]
    red, green, blue = (
        part / 12.92 if part <= 0.04045 else ((part + 0.055) / 1.055) ** 2.4 for part in parts
    )
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


def test_events_are_in_order_and_appear_as_written():
    articles = list(page().iter("article"))
    assert len(articles) == len(EVENTS), f"{len(articles)} articles for {len(EVENTS)} events"
    for article, event in zip(articles, EVENTS, strict=True):
        assert [text(it) for it in article.iter("h2")] == [event["title"]], f"the heading of {event}"
        assert event["start"] in [it.get("datetime") for it in article.iter("time")], f"the time of {event}"
        assert event["summary"] in text(article), f"the summary of {event}"
        alts = [it.get("alt") for it in article.iter("img")]
        assert alts == [event.get("alt", "")] * ("image" in event), f"the alt texts of {event} are {alts}"


def test_each_event_has_its_own_id_and_a_link():
    found = [article.get("id") for article in page().iter("article")]
    assert found == IDS, f"the ids are {found}"
    every = [element.get("id") for element in page().iterfind(".//*[@id]")]
    assert len(every) == len(set(every)), f"an id is repeated: {every}"
    assert {"newsletter", "contact"} <= set(every), "an id of the template is gone"
    links = [link.get("href", "") for link in page().iterfind(".//nav//a")]
    assert [link[1:] for link in links if link[1:] in IDS and link[0] == "#"] == IDS, f"the links are {links}"


def test_the_language_and_the_email_field_are_named():
    assert page().find("html").get("lang") == "en", "the language is not en"
    field = page().find(".//input[@type='email']")
    labels = [label for label in page().iter("label") if text(label)]
    tied = [
        it for it in labels if (it.get("for") == field.get("id") if it.get("for") else field in it.iter())
    ]
    assert tied, "no label belongs to the email field"


def test_text_stands_out_on_both_backgrounds():
    css = re.sub(r"(?s)/\*.*?\*/", "", Path("/app/style.css").read_text().lower())
    colours = dict(re.findall(r"--(\w+)\s*:\s*#([0-9a-f]{6})\b", css))
    assert (colours["paper"], colours["card"]) == ("ffffff", "ebe4d4"), "a background was changed"
    for ink in ("muted", "link"):
        for ground in ("paper", "card"):
            ratio = (luminance(colours[ground]) + 0.05) / (luminance(colours[ink]) + 0.05)
            assert ratio >= 4.5, f"--{ink} on --{ground} has a contrast of {ratio:.2f}"
