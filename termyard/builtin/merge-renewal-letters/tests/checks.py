import re
import subprocess
from pathlib import Path
from xml.etree import ElementTree

TEXT, TABLE, STYLE, FO = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}"
    for name in ("text", "table", "style", "xsl-fo-compatible")
)
# Name, address with | for a line break, plots with their rents, and total.
LETTERS = {
    "0042": ("Bread & Roses Kitchen", "Unit 4 <rear>|12 Mill Lane", {7: "23.13", 12: "46.25"}, "69.38"),
    "0107": (
        "Scouts, 3rd Riverside",
        "The Hut|Ferry Road|Eastbank",
        {3: "17.48", 10: "36.08", 15: "13.04"},
        "66.60",
    ),
    "0113": ("Café Verde", "8 Market Street", {9: "37.19"}, "37.19"),
    "0166": ("Seed Savers", "2 Canal Walk", {25: "27.75"}, "27.75"),
}


def letter(tenant):
    root = ElementTree.parse(f"/app/letters/{tenant}.fodt").getroot()
    for line_break in root.iter(TEXT + "line-break"):
        line_break.text = "|"
    return root


def shown(element):
    """As a word processor shows it: any run of white space is one space."""
    return re.sub(r" ?\| ?", "|", " ".join("".join(element.itertext()).split()))


def assert_originals_are_untouched():
    run = subprocess.run(["sha256sum", "-c", "/tests/originals.sha256"], cwd="/app", capture_output=True)
    assert run.returncode == 0, "the template or a CSV file was changed"


def test_each_current_tenant_has_one_letter_and_the_inputs_are_untouched():
    assert_originals_are_untouched()
    found = sorted(path.name for path in Path("/app/letters").iterdir())
    assert found == [f"{tenant}.fodt" for tenant in LETTERS], f"the folder holds {found}"


def test_every_field_is_filled_and_the_wording_kept():
    for tenant, (name, address, rents, total) in LETTERS.items():
        wanted = [f"Please quote {tenant} when you pay.", name, address, f"Dear {name},"]
        wanted += ["Your tenancy at the allotments is due for renewal.", "Plot", "Rent"]
        wanted += [cell for plot, rent in rents.items() for cell in (str(plot), f"£{rent}")]
        wanted += [f"Please pay £{total} by the end of March."]
        found = [shown(paragraph) for paragraph in letter(tenant).iter(TEXT + "p")]
        assert found == wanted, f"{tenant} reads {found}"


def test_each_plot_has_a_row():
    for tenant, (_, _, rents, _) in LETTERS.items():
        cells = [len(row.findall(TABLE + "table-cell")) for row in letter(tenant).iter(TABLE + "table-row")]
        assert cells == [2] * (1 + len(rents)), f"{tenant} has rows of {cells} cells"


def test_the_total_is_bold():
    for tenant, (*_, total) in LETTERS.items():
        root = letter(tenant)
        styles = root.iterfind(f".//{STYLE}text-properties[@{FO}font-weight='bold']/..")
        names = {style.get(STYLE + "name") for style in styles}
        bold = "".join(
            shown(span) for span in root.iter(TEXT + "span") if span.get(TEXT + "style-name") in names
        )
        assert bold.removeprefix("£") == total, f"the bold text of {tenant} is {bold!r}"
