"""A scripted model server, for testing harnesses and tasks without a provider."""

from termyard.testing.script import Answer, Call, Fault, Request, play
from termyard.testing.server import ScriptedServer

__all__ = ["Answer", "Call", "Fault", "Request", "ScriptedServer", "play"]
