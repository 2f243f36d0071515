#!/bin/bash
# Forgets the index that went with the old table.
sed '/^CREATE UNIQUE INDEX/d' /solution/solve.sh | bash
