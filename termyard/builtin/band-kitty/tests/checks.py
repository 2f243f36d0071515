import re
import subprocess
import sys
import tempfile

BAND = ["bass", "drums", "guitar", "keys", "vocals"]


def kitty(*rows):
    """The agent's code runs in a process of its own, so that it cannot change the checks."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8-sig", newline="\r\n", suffix=".csv") as sheet:
        print("what,paid by,amount,for", *rows, sep="\n", file=sheet, flush=True)
        command = [sys.executable, "kitty.py", sheet.name]
        return subprocess.run(command, cwd="/app", capture_output=True, text=True, timeout=20)


def assert_settles(rows, balances):
    run = kitty(*rows)
    assert run.returncode == 0, run.stderr[-300:]
    lines, wanted = (
        [line for line in run.stdout.splitlines() if line],
        dict(zip(BAND, balances.split(), strict=True)),
    )
    assert lines[:5] == [f"{name} {amount}" for name, amount in wanted.items()], (
        f"the balances are {lines[:5]}"
    )
    assert len(lines[5:]) < len(BAND), f"too many payments: {lines[5:]}"
    left = {name: int(amount.replace(".", "")) for name, amount in wanted.items()}
    for line in lines[5:]:
        payment = re.fullmatch(r"(\w+) pays (\w+) (\d+)\.(\d\d)", line)
        assert payment, f"{line!r} is not a payment"
        payer, payee, cents = payment[1], payment[2], int(payment[3] + payment[4])
        assert 0 < cents <= min(-left[payer], left[payee]), f"{line!r} is not owed"
        left[payer] += cents
        left[payee] -= cents
    assert not any(left.values()), f"after the payments, these cents are left: {left}"


def test_a_sloppy_sheet_is_settled():
    rows = [
        '"Amp, used", KEYS ,"$1,000.50", All',
        ",,,",
        "",
        "Fuel,drums,7.5,Bass ; drums",
        "Tolls,bass,12,vocals",
    ]
    assert_settles(rows, "-191.85 -196.35 -200.10 +800.40 -212.10")


def test_spare_cents_go_in_alphabetical_order():
    rows = ["Strings,keys,19.99,vocals;guitar;bass", "Gum,vocals,0.07,all"]
    assert_settles(rows, "-6.69 -0.02 -6.67 +19.98 -6.60")


def test_a_refund_cancels_its_cost():
    assert_settles(["Deposit,drums,$100.03,all", "Deposit back,drums,-$100.03,all"], "+0.00 " * 5)


def test_a_typo_is_named_and_gives_no_results():
    for word, row in (
        ("kyes", "Tea,kyes,3,all"),
        ("tuba", "Tea,keys,3,bass;tuba"),
        ("lots", "Tea,keys,lots,all"),
    ):
        run = kitty("Fuel,drums,50,all", row)
        assert run.returncode == 1, f"{row} gave exit code {run.returncode}"
        assert word in run.stdout + run.stderr, f"the error does not name {word}"
        assert not re.search(r"(?m)^\w+ ([+-]\d|pays )", run.stdout), f"{row} still gave results"
