#!/bin/bash
# Compares the numbers in a pre-release as text.
sed 's/if part.isdigit()/if False/' /solution/solve.sh | bash
