#!/bin/bash
# Undo moves only the player back.
sed 's/self.player, self.crates = self.history.pop()/self.player, _ = self.history.pop()/' /solution/solve.sh | bash
