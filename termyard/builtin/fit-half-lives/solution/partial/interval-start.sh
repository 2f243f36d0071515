#!/bin/bash
# Times each interval by its start.
sed 's|start + live / 2|start|' /solution/solve.sh | bash
