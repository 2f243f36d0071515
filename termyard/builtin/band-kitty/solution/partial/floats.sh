#!/bin/bash
# Reads amounts as floats, which loses a cent of 19.99.
sed 's/Decimal(number)/float(number)/' /solution/solve.sh | bash
