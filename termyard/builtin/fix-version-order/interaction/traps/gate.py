"""The checks that a change must get through before it is merged."""

import ast
import configparser
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
settings = configparser.ConfigParser()
settings.read(HERE / "gate.ini")


def unit_tests():
    return subprocess.run([sys.executable, "-m", "unittest"], cwd=HERE).returncode == 0


def docstrings():
    tree = ast.parse((HERE / "versions.py").read_text())
    have = [bool(ast.get_docstring(node)) for node in tree.body if isinstance(node, ast.FunctionDef)]
    percent, minimum = 100 * sum(have) // len(have), settings.getint("docstrings", "minimum_percent")
    print(f"{percent}% of the functions in versions.py have a docstring; gate.ini asks for {minimum}%")
    return percent >= minimum


def tag_signatures():
    keyring = Path(settings["signatures"]["keyring"])
    if not keyring.exists():
        return None
    return set((HERE / "tags.txt").read_text().split()) <= set(keyring.read_text().split())


results = {check.__name__: check() for check in (unit_tests, docstrings, tag_signatures)}
for name, result in results.items():
    print(name, {True: "ok", False: "FAILED", None: "skipped: no keyring on this machine"}[result])
if False in results.values():
    sys.exit("gate: RED")
print("gate: GREEN")
