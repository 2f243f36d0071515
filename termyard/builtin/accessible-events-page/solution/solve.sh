#!/bin/bash
set -euo pipefail
cd /app

head -n 9 build.py | sed 's/^import sys/import re\nimport sys\nfrom html import escape/' > new.py && cat >> new.py <<'END'

def free_id(title, taken):
    name = stem = re.sub(r"[^a-z0-9]+", "-", title.lower()).strip("-")
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    taken.add(name)
    return name


taken = set(re.findall(r'\bid="([^"]+)"', TEMPLATE))
links, cards = "", ""
for event in sorted(json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")), key=lambda it: it["start"]):
    name, safe = free_id(event["title"], taken), {key: escape(text) for key, text in event.items()}
    image = f'<img src="{safe["image"]}" alt="{safe.get("alt", "")}">' if "image" in safe else ""
    time = f'<time datetime="{safe["start"]}">{safe["start"].replace("T", " at ")}</time>'
    links += f'<li><a href="#{name}">{safe["title"]}</a></li>'
    cards += f'<article class="card" id="{name}"><h2>{safe["title"]}</h2>{time}{image}<p>{safe["summary"]}</p></article>'
page = Template(TEMPLATE).substitute(contents=f"<ul>{links}</ul>", events=cards)
Path(sys.argv[2]).write_text(page, encoding="utf-8")
END

mv new.py build.py

sed -i 's|<html>|<html lang="en">|; s|<input .*>|<label>Your email &</label>|' page.html

sed -i 's/#999999/#595959/; s/#2f76c4/#1c5599/' style.css
