"""Whether one call is tried again, and when."""

import random

from termyard.engine.models.faults import Fault

FIRST_WAIT_SEC = 0.5
LONGEST_WAIT_SEC = 60.0
LONGEST_RETRY_AFTER_SEC = 300.0
_RETRIES_BEFORE_CONTACT = 3
_PATIENCE = 5


class Retries:
    def __init__(self, limit: int, successes: int) -> None:
        self.taken = 0
        self._limit = limit
        self._strikes = 0
        self._successes = successes

    def wait_after(self, fault: Fault, successes: int) -> float | None:
        """Seconds until the next attempt, or None to give up. `successes` counts the whole endpoint's."""
        if fault.kind not in ("throttled", "unreachable", "transient"):
            return None
        # Losing a race for a busy endpoint that serves other calls is no sign that it is down.
        if fault.kind != "throttled" or successes == self._successes:
            self._strikes += 1
        self._successes = successes
        # An endpoint that has never been reached most likely has a wrong address.
        unknown = fault.kind == "unreachable" and not successes
        limit = min(self._limit, _RETRIES_BEFORE_CONTACT) if unknown else self._limit
        if self._strikes > limit or self.taken >= self._limit * _PATIENCE:
            return None
        self.taken += 1
        if fault.retry_after is not None:
            return min(fault.retry_after * random.uniform(1, 1.2), LONGEST_RETRY_AFTER_SEC)
        return min(FIRST_WAIT_SEC * 2.0 ** (self.taken - 1), LONGEST_WAIT_SEC) * random.uniform(0.5, 1)
