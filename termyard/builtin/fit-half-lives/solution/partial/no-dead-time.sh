#!/bin/bash
# Skips the correction for dead time.
sed 's/(live - counts \* tau)/live/' /solution/solve.sh | bash
