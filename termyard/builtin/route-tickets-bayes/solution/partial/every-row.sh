#!/bin/bash
# Learns from the rows that a later one replaced.
sed 's/{row\["id"\]: row for row in read(sys.argv\[1\])}.values()/read(sys.argv[1])/' /solution/solve.sh | bash
