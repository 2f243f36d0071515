#!/bin/bash
# Misses the rotated log.
sed 's/access.log[*]/access.log/' /solution/solve.sh | bash
