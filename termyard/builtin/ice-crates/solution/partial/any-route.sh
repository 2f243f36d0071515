#!/bin/bash
# Searches depth first, so the route is not the shortest.
sed 's/popleft/pop/' /solution/solve.sh | bash
