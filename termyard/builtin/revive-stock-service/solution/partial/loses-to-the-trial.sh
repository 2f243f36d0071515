#!/bin/bash
# Puts its settings in a file that 9-trial.ini overrides.
sed 's/99-local/30-local/' /solution/solve.sh | bash
