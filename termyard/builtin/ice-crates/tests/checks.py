import subprocess
import sys
import tempfile


def run(program, level, *arguments):
    """The agent's code runs in a process of its own, so that it cannot change the checks."""
    with tempfile.NamedTemporaryFile("w") as file:
        print(*level.split(), sep="\n", file=file, flush=True)
        command = [sys.executable, program, file.name, *arguments]
        return subprocess.run(command, cwd="/app", capture_output=True, text=True, timeout=20)


def walled(*rows):
    wall = "#" * (len(rows[0]) + 2)
    return " ".join([wall, *(f"#{row}#" for row in rows), wall])


def assert_plays(level, keys, board, moves, state="unsolved"):
    found = run("game.py", level, keys).stdout.split()
    assert found == [*board.split(), "moves:", str(moves), state], f"{keys} on {level} gave {found}"


def test_a_crate_slides_until_the_ice_ends_or_something_is_in_its_way():
    level = walled("@$~~..o", ".$~~~~~", ".$~~$..", ".$~~o..")
    assert_plays(level, "dasdasdasd", walled("..~~$.o", "..~~~~$", "..~$$..", ".@~~*.."), 10)


def test_the_player_does_not_slide_and_floor_is_not_slippery():
    assert_plays(walled("o~~$.$~~~@"), "aaaaaa", walled("o~~$$@~~~."), 4)
    assert_plays(walled(*"@$~~o."), "s", walled(*".@~~*."), 1, "solved")


def test_undo_takes_back_only_moves_that_counted():
    level = walled("@$~~.o")
    assert_plays(level, "zwdddsdzzz", walled(".@~~$o"), 1)
    assert_plays(level, "ddwzzzd", walled(".@~~$o"), 1)
    assert_plays(level, "dazz", level, 0)


def test_the_solver_finds_a_shortest_route():
    for level, shortest in (
        (walled("...o...", "@$~~~$.", ".......", "..$~~o."), 11),
        (walled(".....", ".$~~.", "@.~$.", "o...o"), 14),
        (walled("@.*"), 0),
    ):
        found = run("solve.py", level)
        keys = found.stdout.strip()
        assert found.returncode == 0, f"no route for {level}"
        assert set(keys) <= set("wasd"), f"{keys!r} is not a route"
        assert len(keys) == shortest, f"{keys!r} for {level}, where the shortest has {shortest} keys"
        assert run("game.py", level, keys).stdout.split()[-1] == "solved", f"{keys} does not solve {level}"


def test_the_solver_says_when_ice_makes_a_level_impossible():
    found = run("solve.py", walled(".#o#..", "@$~~~.", "......"))
    assert (found.returncode, found.stdout) == (1, ""), (
        f"exit code {found.returncode}, output {found.stdout!r}"
    )
