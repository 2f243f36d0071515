#!/bin/bash
set -euo pipefail
cd /app

python3 - <<'END'
from pathlib import Path

code = Path("game.py").read_text().replace("self.moves = 0", "self.moves = 0\n        self.history = []")
press = """    def press(self, key):
        if key == "z" and self.history:
            self.player, self.crates = self.history.pop()
        elif key in STEPS and (state := self.after(key)):
            self.history.append((self.player, self.crates))
            self.player, self.crates = state
        self.moves = len(self.history)

    def after(self, key):
        ahead = rest = beyond(self.player, key)
        if ahead not in self.crates:
            return (ahead, frozenset(self.crates)) if self.is_free(ahead) else None
        while self.is_free(beyond(rest, key)) and (rest == ahead or self.tiles[rest] == "~"):
            rest = beyond(rest, key)
        return (ahead, frozenset(self.crates - {ahead} | {rest})) if rest != ahead else None

"""
Path("game.py").write_text(code[: code.index("    def press")] + press + code[code.index("    def is_solved") :])
END

cat > solve.py <<'END'
import sys
from collections import deque
from pathlib import Path

from game import STEPS, Game

game = Game(Path(sys.argv[1]).read_text())
start = game.player, frozenset(game.crates)
routes, queue = {start: ""}, deque([start])
while queue:
    game.player, game.crates = state = queue.popleft()
    if game.is_solved():
        print(routes[state])
        sys.exit()
    for key in STEPS:
        if (reached := game.after(key)) and reached not in routes:
            routes[reached] = routes[state] + key
            queue.append(reached)
sys.exit("no solution")
END
