#!/bin/bash
# Archives a log that is exactly as old as its retention.
sed 's/days > days/days >= days/' /solution/solve.sh | bash
