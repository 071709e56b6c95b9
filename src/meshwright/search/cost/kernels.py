"""The share of a device's best rate that a product or an attention kernel reaches."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence

from meshwright.graph.graph import Node
from meshwright.mesh.cluster.hardware import Device
from meshwright.mesh.cluster.presets import PRESETS, preset_for

# A processor computes one square of the result at a time, of which tensor cores fill whole strips.
_TILE, _STRIP = 128, 64
# Beginning and ending a tile cost as much as this many terms of its sum.
_TILE_OVERHEAD = 128
# A longer sum is shared between processors that would be idle.
_LONGEST_SUM = 4096
# Attention reaches half of its rate over this many keys.
_HALF_RATE_KEYS = 800
# For a convolution or a fused head, whose tiles their shapes do not show.
_USUAL = 0.9
# On a CPU, fused attention runs at this share of a matmul's rate.
_CPU_ATTENTION = 0.6
# A CPU packs each element of the three matrices, which costs as much as this many terms.
_PACKING = 64
# Below this product of its sides, an op's own cost is taken to cover that.
_LEAST_PACKED = 64**3
# A CPU's rate is that of a product of this shape, which is the one that calibration times.
_CPU_REFERENCE = (512, 1024, 512)


def _is_attention(node: Node) -> bool:
    return "attention" in node.op.name()


def _summed_terms(node: Node, result: Sequence[int], flops: float) -> float:
    """The terms that a matrix product sums for each element. 0 for other ops and empty results."""
    if "mm" not in node.op.name() or len(result) < 2 or 0 in result:
        return 0.0
    return flops / 2 / math.prod(result)


def cpu_efficiency(node: Node, result: Sequence[int], flops: float) -> float:
    """The same share as `Kernels.efficiency`, for a CPU."""
    if _is_attention(node):
        return _CPU_ATTENTION
    if not (terms := _summed_terms(node, result, flops)):
        return 1.0
    sides = *result[-2:], terms
    usual, own = (1 + sum(_PACKING / side for side in each) for each in (_CPU_REFERENCE, sides))
    return 1.0 if math.prod(sides) < _LEAST_PACKED else min(usual / own, 1.0)


class Kernels:
    def __init__(self, device: Device, attention: Collection[str]) -> None:
        """`attention` names the kernels that torch may choose from."""
        self._preset = PRESETS[preset_for(device.kind) or "gpu"]
        self._allowed = attention

    def efficiency(self, node: Node, result: Sequence[int], flops: float) -> float:
        """`result` is the shape of the op's first output on one rank, and `flops` that rank's."""
        if _is_attention(node):
            keys = node.rule.sizes.get("k", 1)
            return self._preset.attention[self._kernel(node)] * keys / (keys + _HALF_RATE_KEYS)
        terms = _summed_terms(node, result, flops)
        return self.of_product(result, terms) if terms else _USUAL

    def of_product(self, result: Sequence[int], terms: float) -> float:
        *batch, rows, columns = result
        filled = math.prod(n / (math.ceil(n / _STRIP) * _STRIP) for n in (rows, columns))
        tiles = math.prod(batch) * math.ceil(rows / _TILE) * math.ceil(columns / _TILE)
        tiles *= math.ceil(terms / _LONGEST_SUM)
        # The last wave of tiles leaves half of the processors idle, on average.
        busy = tiles / max(tiles + self._preset.processors / 2, self._preset.processors)
        return max(filled * busy * terms / (terms + _TILE_OVERHEAD), 1e-9)

    def _kernel(self, node: Node) -> str:
        """The one that was captured on a GPU, or else the one that torch would choose there."""
        name, kernels = node.op.name(), list(self._preset.attention)
        if "for_cpu" not in name and (own := [kernel for kernel in kernels if kernel in name]):
            return own[0]
        if node.kwargs.get("attn_mask") is not None or node.inputs[0].dtype.itemsize > 2:
            kernels.remove("flash")
        return next((kernel for kernel in kernels if kernel in self._allowed), "efficient")
