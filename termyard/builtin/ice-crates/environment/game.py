"""The rules of Ice Crates. `python3 game.py LEVEL KEYS` shows a level after those keys.

A level is drawn with # wall, . floor, ~ ice, o goal, @ player, $ crate and * crate on a goal. Walls enclose it.
"""

import sys
from pathlib import Path

STEPS = {"w": (-1, 0), "a": (0, -1), "s": (1, 0), "d": (0, 1)}
BENEATH = {"@": ".", "$": ".", "*": "o"}


def beyond(place, key):
    return place[0] + STEPS[key][0], place[1] + STEPS[key][1]


class Game:
    def __init__(self, text):
        self.rows = text.split()
        signs = {(y, x): sign for y, row in enumerate(self.rows) for x, sign in enumerate(row)}
        self.tiles = {place: BENEATH.get(sign, sign) for place, sign in signs.items()}
        self.crates = {place for place, sign in signs.items() if sign in "$*"}
        self.player = next(place for place, sign in signs.items() if sign == "@")
        self.moves = 0

    def is_free(self, place):
        return self.tiles[place] != "#" and place not in self.crates

    def press(self, key):
        if key not in STEPS:
            return
        self.moves += 1
        ahead = beyond(self.player, key)
        if ahead in self.crates and self.is_free(beyond(ahead, key)):
            self.crates.remove(ahead)
            self.crates.add(beyond(ahead, key))
        if self.is_free(ahead):
            self.player = ahead

    def is_solved(self):
        return all(place in self.crates for place, tile in self.tiles.items() if tile == "o")

    def sign(self, place):
        if place in self.crates:
            return "*" if self.tiles[place] == "o" else "$"
        return "@" if place == self.player else self.tiles[place]

    def draw(self):
        rows = ["".join(self.sign((y, x)) for x in range(len(row))) for y, row in enumerate(self.rows)]
        return "\n".join([*rows, f"moves: {self.moves}", "solved" if self.is_solved() else "unsolved"])


if __name__ == "__main__":
    game = Game(Path(sys.argv[1]).read_text())
    for key in sys.argv[2]:
        game.press(key)
    print(game.draw())
