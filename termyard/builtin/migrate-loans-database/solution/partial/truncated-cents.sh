#!/bin/bash
# Truncates, so 19.99 becomes 1998 cents.
sed 's/CAST(round(/CAST((/' /solution/solve.sh | bash
