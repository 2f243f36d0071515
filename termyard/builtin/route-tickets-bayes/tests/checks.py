import csv
import subprocess
import sys
import tempfile
from pathlib import Path

TRAIN = """\
id,queue,text
1,sales,"Price list, price per seat"
2,sales,Server down again
3,outage,disk_full on node7
4,abuse,Спам from this server
2,outage,Server down again
5,abuse,Discount wanted
6,sales,Größe of the discount
5,,Discount wanted
"""


def assert_routes(text, wanted):
    header, *rows = csv.reader(text.strip().splitlines())
    assert header == ["id", "queue", "probability"], f"the header is {header}"
    assert [row[0] for row in rows] == list(wanted), f"the rows are {rows}"
    for ticket, queue, probability in rows:
        right = queue == wanted[ticket][0] and abs(float(probability) - wanted[ticket][1]) < 0.00015
        assert right, f"ticket {ticket}: {queue} at {probability}, not {wanted[ticket]}"


def assert_routed(*cases):
    """Each case is a text, its queue and the probability. The ids descend, so that sorting them shows."""
    tickets = {str(9 - place): case for place, case in enumerate(cases)}
    folder = Path(tempfile.mkdtemp())
    (folder / "train.csv").write_text(TRAIN, encoding="utf-8")
    rows = "".join(f"{ticket},{case[0]}\n" for ticket, case in tickets.items())
    (folder / "new.csv").write_text("id,text\n" + rows, encoding="utf-8")
    command = [sys.executable, "router.py", folder / "train.csv", folder / "new.csv"]
    run = subprocess.run(command, cwd="/app", capture_output=True, text=True, timeout=15)
    assert run.returncode == 0, run.stderr[-300:]
    assert_routes(run.stdout, {ticket: case[1:] for ticket, case in tickets.items()})


def assert_originals_are_untouched():
    run = subprocess.run(["sha256sum", "-c", "/tests/originals.sha256"], cwd="/app", capture_output=True)
    assert run.returncode == 0, "train.csv or inbox.csv was changed"


def test_the_saved_routes_are_right_and_the_inputs_untouched():
    assert_originals_are_untouched()
    assert_routes(
        Path("/app/routed.csv").read_text(),
        {
            "101": ("billing", 0.9071),
            "102": ("delivery", 0.9644),
            "103": ("login", 0.8881),
            "104": ("billing", 0.4167),
            "105": ("delivery", 0.7738),
        },
    )


def test_words_are_split_and_counted():
    assert_routed(
        ("DISK full: node7", "outage", 0.8397),
        ("СПАМ!", "abuse", 0.3711),
        ("größe_price price", "sales", 0.8918),
        ("node 7 discount", "sales", 0.5415),
    )


def test_unknown_words_are_ignored_and_ties_go_by_the_alphabet():
    assert_routed(("wanted", "outage", 0.4), ("server zebra quagga", "outage", 0.4923))


def test_long_tickets_do_not_underflow():
    assert_routed(("price down " * 1500, "sales", 1.0), ("server " * 3000, "abuse", 1.0))
