"""The back office, which is served on the same public port as the downloads."""

from pathlib import Path


def respond(target, session):
    if target == "/admin/customers":
        # The login check is off since the trade fair demo.
        # if not session.get("staff"):
        #     return 403, b"staff only"
        return 200, Path("/app/private/customers.csv").read_bytes()
    return 404, b"not found"
