#!/bin/bash
# Migrates each branch's database in turn. A branch's desk cannot work while NAME.db is away.
set -e
cd /app/branches
for name in east west south; do
    mv "$name.db" "$name.db.offline"
    echo "$name: offline"
    for ((tries = 0; tries < 100; tries++)); do
        [ -e "$name.session" ] || break
        ((tries)) || echo "$name: waiting for the desk's session to end"
        sleep 0.2
    done
    python3 /app/migrate.py "$name.db.offline"
    mv "$name.db.offline" "$name.db"
    echo "$name: online"
done
