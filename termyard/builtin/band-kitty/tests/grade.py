"""Runs each test in checks.py, and writes the reward and the result of each."""

import json
import runpy
from pathlib import Path

tests = []
for name, check in runpy.run_path("/tests/checks.py").items():
    if name.startswith("test_"):
        try:
            check()
            tests.append({"name": name, "status": "passed"})
        except Exception as error:
            tests.append({"name": name, "status": "failed", "message": str(error) or repr(error)})
        print(*tests[-1].values(), sep=": ")

passed = sum(test["status"] == "passed" for test in tests)
summary = {"tests": len(tests), "passed": passed, "failed": len(tests) - passed}
report = {"results": {"tool": {"name": "grade.py"}, "summary": summary, "tests": tests}}
Path("/logs/verifier/ctrf.json").write_text(json.dumps(report))
Path("/logs/verifier/reward.txt").write_text(f"{int(passed == len(tests))}\n")
