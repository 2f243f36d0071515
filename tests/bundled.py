"""The bundled suite, for tests that need only a part of it."""

from termyard.api.conducts import HARNESSES
from termyard.engine.tasks.load import BUILTIN

NAMES = sorted(path.parent.name for path in BUILTIN.glob("*/task.toml"))
ONE = BUILTIN / "archive-old-logs"
CAREFUL, CARELESS = HARNESSES
