#!/bin/bash
# Charges for plots that were given up.
sed 's/ if not plot\["ended"\]//' /solution/solve.sh | bash
