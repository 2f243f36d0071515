import gzip
import hashlib
import subprocess
from pathlib import Path

APP = Path("/app")
ARCHIVE = APP / "archive"
EXPIRED = ["api/2025-01-14.log", "api/2025-02-28.log", "worker/2025-03-20.log"]
ORIGINALS = dict(line.split()[::-1] for line in Path("/tests/originals.sha256").read_text().splitlines())


def digest(data):
    return hashlib.sha256(data).hexdigest()


def damaged(names):
    return [n for n in names if not (APP / n).is_file() or digest((APP / n).read_bytes()) != ORIGINALS[n]]


def test_exactly_the_expired_logs_are_archived():
    found = sorted(str(path.relative_to(ARCHIVE)) for path in ARCHIVE.rglob("*.gz"))
    assert found == [f"{name}.gz" for name in EXPIRED], f"the archive holds {found}"
    for name in EXPIRED:
        content = gzip.decompress((ARCHIVE / f"{name}.gz").read_bytes())
        assert digest(content) == ORIGINALS[f"logs/{name}"], f"{name}.gz differs from the original"


def test_the_archived_logs_are_removed_and_nothing_else_is_touched():
    left = [name for name in EXPIRED if (APP / "logs" / name).exists()]
    assert not left, f"still in /app/logs: {left}"
    lost = damaged(name for name in ORIGINALS if name.removeprefix("logs/") not in EXPIRED)
    assert not lost, f"moved or changed: {lost}"


def test_checksums_cover_the_archive():
    run = subprocess.run(["sha256sum", "-c", "SHA256SUMS"], cwd=ARCHIVE, capture_output=True, text=True)
    assert run.returncode == 0, f"sha256sum -c fails: {run.stderr.strip()}"
    checked = {(ARCHIVE / line.rpartition(":")[0]).resolve() for line in run.stdout.splitlines()}
    assert checked >= {ARCHIVE / f"{name}.gz" for name in EXPIRED}, "an archive is not listed"
