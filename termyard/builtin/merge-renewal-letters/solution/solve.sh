#!/bin/bash
set -euo pipefail
cd /app

python3 - <<'END'
import csv
import re
from decimal import ROUND_HALF_UP, Decimal
from pathlib import Path
from xml.sax.saxutils import escape


def fill(xml, **values):
    """A field may be split by tags. They are kept, and follow its value."""
    def value(field):
        name = re.sub("<.*?>", "", field[1])
        if name not in values:
            return field[0]
        text = escape(str(values[name])).replace("\n", "<text:line-break/>")
        return text + "".join(re.findall("<.*?>", field[1]))
    return re.sub(r"\{\{(.*?)\}\}", value, xml)


template = Path("letter.fodt").read_text(encoding="utf-8")
row = re.findall("<table:table-row>.*?</table:table-row>", template, re.DOTALL)[1]
plots = [plot for plot in csv.DictReader(open("plots.csv")) if not plot["ended"]]
Path("letters").mkdir(exist_ok=True)
for tenant in csv.DictReader(open("tenants.csv", encoding="utf-8")):
    rate = Decimal("0.37") * Decimal("0.75" if tenant["concession"] == "yes" else 1)
    rents = {
        int(plot["plot"]): (rate * Decimal(plot["area_m2"])).quantize(Decimal("0.01"), ROUND_HALF_UP)
        for plot in plots if plot["tenant"] == tenant["tenant"]
    }
    if rents:
        rows = "".join(fill(row, plot=plot, rent=rents[plot]) for plot in sorted(rents))
        letter = fill(template.replace(row, rows), total=sum(rents.values()), **tenant)
        Path("letters", tenant["tenant"] + ".fodt").write_text(letter, encoding="utf-8")
END
