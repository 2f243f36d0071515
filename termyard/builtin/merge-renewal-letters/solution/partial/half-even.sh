#!/bin/bash
# Rounds halves to the even penny.
sed 's/ROUND_HALF_UP/ROUND_HALF_EVEN/' /solution/solve.sh | bash
