"""The file that lists a job's communication groups."""

from collections.abc import Iterable
from itertools import chain

from meshwright.comm import job
from meshwright.comm.consensus import on_first_rank
from meshwright.comm.objects import all_gather_object
from meshwright.mesh.cluster.files import write_config

VERSION = 1

Group = tuple[str, tuple[int, ...]]


def save_groups(path: str, mine: Iterable[Group]) -> None:
    """Every rank passes the name and ranks of each group that it is in; rank 0 writes them all."""
    groups = chain.from_iterable(all_gather_object(set(mine)))
    on_first_rank(lambda: write_groups(path, job.current().world, groups))


def write_groups(path: str, world: Iterable[int], groups: Iterable[Group]) -> None:
    distinct = {("world", tuple(world))}.union(groups)
    listed = [{"name": name, "ranks": list(ranks)} for name, ranks in sorted(distinct)]
    write_config(path, {"version": VERSION, "groups": listed}, "json")
