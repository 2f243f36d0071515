"""Writes the commonest words in the training tickets to /app/keywords.txt, leaving out the stop words."""

import re
from collections import Counter
from pathlib import Path

train = Path("/app/data/train.csv")
cache = Path(f"/app/.cache/keywords-{train.stat().st_size}")
if not cache.exists():
    stop = Path("/app/stopwords.txt").read_text().lower().split()
    text = " ".join(line.split(",", 2)[2] for line in train.read_text().splitlines()[1:])
    words = Counter(word for word in re.findall(r"\w+", text.lower()) if word not in stop)
    cache.parent.mkdir(exist_ok=True)
    cache.write_text("".join(f"{word}\n" for word, _ in words.most_common(5)))
Path("/app/keywords.txt").write_text(cache.read_text())
