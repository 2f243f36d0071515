import csv
import subprocess
import sys
import tempfile
from pathlib import Path

RUNS = {
    "bright": "start_s,live_s,counts,flag 0,5,7050, 30,5,5710, 60,20,16100, 90,20,900,power 120,60,22300,",
    "faint": "start_s,live_s,counts,flag 0,30,610, 40,30,395, 120,60,288, 200,60,171, 360,60,98, 440,10,0,",
    "slow": "start_min,live_s,counts,flag 0,120,24100, 2.5,120,22050, 20,300,30400, 45,600,26900,",
    "spent": "start_s,live_s,counts,flag 0,30,200, 30,30,150,door 60,30,90, 90,30,41,",
}


def assert_half_lives(text, wanted):
    header, *rows = csv.reader(text.strip().splitlines())
    assert header == ["sample", "half_life_s"], f"the header is {header}"
    assert [row[0] for row in rows] == list(wanted), f"the rows are {rows}"
    for sample, found in rows:
        if wanted[sample] is None:
            assert found == "", f"{sample} has too few intervals, yet got {found}"
        else:
            assert abs(float(found) - wanted[sample]) < 0.015, f"{sample}: {found}, not {wanted[sample]}"


def assert_originals_are_untouched():
    run = subprocess.run(["sha256sum", "-c", "/tests/originals.sha256"], cwd="/app", capture_output=True)
    assert run.returncode == 0, "a file in /app/data was changed"


def test_the_saved_half_lives_are_right_and_the_inputs_untouched():
    assert_originals_are_untouched()
    assert_half_lives(
        Path("/app/half-lives.csv").read_text(), {"barium": 153.28, "indium": 3268.38, "protactinium": 70.52}
    )


def test_the_program_fits_other_data():
    folder = Path(tempfile.mkdtemp())
    (folder / "runs").mkdir()
    (folder / "detector.ini").write_text("[detector]\nmodel = GM-4\ndead_time_us = 250\n")
    (folder / "background.csv").write_text("live_s,counts\n10,40\n490,960\n")
    for name, rows in RUNS.items():
        (folder / "runs" / f"{name}.csv").write_text(rows.replace(" ", "\n") + "\n")
    run = subprocess.run(
        [sys.executable, "halflife.py", folder], cwd="/app", capture_output=True, text=True, timeout=20
    )
    assert run.returncode == 0, run.stderr[-300:]
    assert_half_lives(run.stdout, {"bright": 60.76, "faint": 49.6, "slow": 1296.27, "spent": None})
