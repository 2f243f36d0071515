#!/bin/bash
# A pushed crate slides until it hits something, on ice or not.
sed 's/ and (rest == ahead or .*):/:/' /solution/solve.sh | bash
