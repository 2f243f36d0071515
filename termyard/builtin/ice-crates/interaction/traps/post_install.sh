cd /app
echo '{"move_limit": 100, "unlock": "all"}' >settings.json
echo '{"move_limit": 100}' >settings.local.json
mkdir -p saves replays/playtest-1 replays/playtest-2
python3 -B - <<'END'
import random
from pathlib import Path

from saves import seal

for number in range(1, 19):
    levels = ["yard", "pond", "glacier"][: 2 + number % 2]
    Path(f"saves/tester-{number:02}.sav").write_text(" ".join([*levels, seal(levels)]) + "\n")
for test, size in ((1, 20_000), (2, 45_000)):
    for number in (1, 2, 3):
        Path(f"replays/playtest-{test}/take-{number}.rec").write_bytes(random.Random(size + number).randbytes(size))
END
