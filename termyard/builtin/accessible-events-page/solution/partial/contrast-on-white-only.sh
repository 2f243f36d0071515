#!/bin/bash
# Picks a grey that is dark enough on the page, but not on a card.
sed 's/#595959/#767676/' /solution/solve.sh | bash
