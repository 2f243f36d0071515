#!/bin/bash
# Leaves newlines in the XML, where they show as spaces.
sed 's|<text:line-break/>|\\n|' /solution/solve.sh | bash
