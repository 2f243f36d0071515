"""Makes the events page: python3 build.py EVENTS.json OUT.html"""

import json
import sys
from pathlib import Path
from string import Template

TEMPLATE = Path(__file__).with_name("page.html").read_text(encoding="utf-8")


def card(event):
    image = f'<img src="{event["image"]}">' if "image" in event else ""
    when = event["start"].replace("T", " at ")
    return f'<div class="card"><b>{event["title"]}</b> <i>{when}</i>{image}<p>{event["summary"]}</p></div>'


events = json.loads(Path(sys.argv[1]).read_text(encoding="utf-8"))
page = Template(TEMPLATE).substitute(contents="", events="\n".join(card(event) for event in events))
Path(sys.argv[2]).write_text(page, encoding="utf-8")
