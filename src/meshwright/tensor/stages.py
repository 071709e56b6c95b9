"""Which meshes are pipeline stages. All ranks run the script's ops on a stage's tensors."""

from __future__ import annotations

from meshwright.comm import job
from meshwright.mesh.mesh import Mesh

_STAGE = "pipeline stage"


def note_stage(mesh: Mesh) -> None:
    job.current().state[_STAGE, mesh] = True


def is_stage(mesh: Mesh) -> bool:
    return (here := job.running()) is not None and (_STAGE, mesh) in here.state
