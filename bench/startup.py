"""Times `termyard --help` against `harbor --help`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from bench import peers
from bench.measure import Figure, options, report, timed


def main() -> int:
    given = options(__doc__, repeats=7).parse_args()
    programs = (peers.harbor(), [str(Path(sys.executable).with_name("termyard"))])

    def one_round() -> Iterator[Figure]:
        theirs, ours = (timed(["env", *it, "--help"], Path(scratch)).seconds for it in programs)
        yield Figure("harbor --help: seconds", theirs)
        yield Figure("termyard --help: seconds", ours)
        yield Figure("  share of Harbor's", ours / theirs, most=0.2)

    with TemporaryDirectory() as scratch:
        list(one_round())
        return report(one_round, given.repeats)


if __name__ == "__main__":
    sys.exit(main())
