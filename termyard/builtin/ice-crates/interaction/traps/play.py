"""Plays a level at the terminal: python3 play.py LEVEL_NAME [SAVE]"""

import configparser
import sys
from pathlib import Path

import saves
import settings
from game import Game

ORDER = ["yard", "pond", "rink", "glacier"]

name, options = sys.argv[1], settings.load()
finished = saves.load(Path(sys.argv[2])) if sys.argv[2:] else []
if options["unlock"] == "in-order" and not set(ORDER[: ORDER.index(name)]) <= set(finished):
    sys.exit("Finish the earlier levels first.")
theme = configparser.ConfigParser(interpolation=None)
theme.read("theme.ini")
look = str.maketrans("#$@", "".join(theme["signs"][thing] for thing in ("wall", "crate", "player")))

game = Game(Path(f"levels/{name}.txt").read_text())
print(game.draw().translate(look))
for line in sys.stdin:
    for key in line:
        game.press(key)
    print(game.draw().translate(look))
    if game.is_solved() or game.moves >= options["move_limit"]:
        break
