#!/bin/bash
# Leaves log space before it normalises, which fails on a long ticket.
sed 's|1 / sum(math.exp(score - scores\[best\])|math.exp(scores[best]) / sum(math.exp(score)|' /solution/solve.sh | bash
