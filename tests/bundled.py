"""The bundled suite, for tests that need only a part of it."""

from termyard.api.running import DEMO_SCRIPTS
from termyard.engine.tasks.load import BUILTIN

NAMES = sorted(path.parent.name for path in BUILTIN.glob("*/task.toml"))
ONE = BUILTIN / "archive-old-logs"
CAREFUL, CARELESS = (f"script,file={DEMO_SCRIPTS / name},label={name}" for name in ("careful", "careless"))
