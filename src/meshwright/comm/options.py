"""The settings of `mw.init`."""

from __future__ import annotations

import numbers
import os
from dataclasses import dataclass, replace
from datetime import timedelta

_TRANSPORTS = ("auto", "torch")
_SWITCHES = {"": None, "0": False, "false": False, "1": True, "true": True}
_LONGEST_TIMEOUT = 20 * 24 * 3600


@dataclass
class Options:
    """A rank's transports share one instance, which `init` changes in place when called again."""

    transport: str = "auto"
    timeout: float = 600.0
    check: bool | None = None
    """Whether to compare calls over NCCL. None compares those that the user's own code makes."""

    @staticmethod
    def from_environment() -> Options:
        transport, timeout, check = (
            os.environ.get(f"MESHWRIGHT_{name}", "") for name in ("TRANSPORT", "TIMEOUT", "CHECK")
        )
        if check.lower() not in _SWITCHES:
            raise ValueError(f"MESHWRIGHT_CHECK must be 0 or 1; got {check!r}")
        try:
            seconds = float(timeout) if timeout else None
        except ValueError:
            raise ValueError(f"MESHWRIGHT_TIMEOUT must be in seconds; got {timeout!r}") from None
        return Options().updated(transport or None, seconds, _SWITCHES[check.lower()])

    def updated(
        self, transport: str | None, timeout: float | timedelta | None, check: bool | None
    ) -> Options:
        """A checked copy; None keeps a setting."""
        new = replace(self)
        if transport is not None:
            if transport not in _TRANSPORTS:
                raise ValueError(
                    f"transport (or MESHWRIGHT_TRANSPORT) must be 'auto' or 'torch'; "
                    f"got {transport!r}"
                )
            new.transport = transport
        if timeout is not None:
            seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
            if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
                raise TypeError(f"timeout must be seconds or a timedelta; got {timeout!r}")
            if not 0.001 <= float(seconds) <= _LONGEST_TIMEOUT:
                raise ValueError(f"timeout must be from a millisecond to 20 days; got {timeout!r}")
            new.timeout = float(seconds)
        if check is not None:
            if not isinstance(check, bool):
                raise TypeError(f"check must be True or False; got {check!r}")
            new.check = check
        return new
