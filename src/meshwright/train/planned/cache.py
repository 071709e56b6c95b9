"""Plans kept on disk, so that a second start of the same job skips the search."""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path

from meshwright._cache import cache_folder
from meshwright.search.plan.plan import Plan

MAX_PLANS = 64


def cached(key: object, search: Callable[[], Plan]) -> Plan:
    """The plan that is stored under `key`, or else the result of `search`, which is then stored.

    The key's repr must show all that the plan depends on. Errors of the cache are ignored.
    """
    folder = cache_folder()
    if folder is None:
        return search()
    started = time.perf_counter()
    path = folder / f"plan-{hashlib.sha256(repr((key, _sources())).encode()).hexdigest()}.json"
    with suppress(OSError, ValueError):
        found = Plan.load(path)
        path.touch()
        return replace(found, search_seconds=time.perf_counter() - started)
    found = search()
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        found.save(path)
        plans = sorted(folder.glob(f"plan-{'?' * 64}.json"), key=os.path.getmtime)
        for oldest in plans[:-MAX_PLANS]:
            oldest.unlink()
    return found


@cache
def _sources() -> str:
    """A hash of Meshwright's source, since another version may find a better plan."""
    digest = hashlib.sha256()
    for file in sorted(Path(__file__).parents[2].rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
