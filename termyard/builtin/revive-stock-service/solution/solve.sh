#!/bin/bash
set -euo pipefail
cd /app

intact=$(cd snapshots && { sha256sum -c SHA256SUMS || true; } | sed -n 's/: OK$//p' | sort | tail -n 1)

# The name must sort after 9-trial.ini.
cat > conf.d/99-local.ini <<END
[stockd]
host = 127.0.0.1
port = 8750
require_token = yes
snapshot = snapshots/$intact
END

chmod 600 token
python3 stockctl.py start
