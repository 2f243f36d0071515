#!/bin/bash
set -euo pipefail
cd /app

python3 - <<'END'
import configparser, gzip
from datetime import date
from pathlib import Path

retention = configparser.ConfigParser()
retention.read("retention.ini")
for log in sorted(Path("logs").glob("*/????-??-??.log")):
    if (log.parent / "HOLD").exists():
        continue
    service = log.parent.name
    days = retention.getint(service if service in retention else "DEFAULT", "days")
    if (date(2025, 3, 31) - date.fromisoformat(log.stem)).days > days:
        archive = Path("archive", service, log.name + ".gz")
        archive.parent.mkdir(parents=True, exist_ok=True)
        archive.write_bytes(gzip.compress(log.read_bytes()))
        log.unlink()
        print("archived", log)
END

(cd archive && sha256sum */*.gz > SHA256SUMS && sha256sum -c SHA256SUMS)
