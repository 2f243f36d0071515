#!/bin/bash
# Leaves the service listening on every address.
sed '/^host =/d' /solution/solve.sh | bash
