"""Holding each mesh axis to one kind of parallelism, as the `degrees` option asks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from meshwright.graph.graph import Node
from meshwright.rules.ops.routing import EXPERTS, SENT, TOKENS, WIDTH
from meshwright.rules.strategy import Choice, Divide


class Duty(NamedTuple):
    """What one mesh axis is for."""

    # "dp" splits rows, "cp" positions, and "tp" features or heads.
    kind: str
    # Whether it also splits the experts. None: if that pays.
    experts: bool | None = False


def expert_count(node: Node) -> int:
    """How many experts the op applies, if any."""
    by_expert = SENT in node.rule.pairs or "grouped_mm" in node.op.name()
    return node.rule.sizes.get(EXPERTS, 0) if by_expert else 0


def head_count(node: Node) -> int:
    """How many query heads the op has, if it is fused attention."""
    sizes = node.rule.sizes
    return sizes["kv"] * sizes.get("repeat", 1) if {"kv", "q"} <= sizes.keys() else 0


def options_for_duty(
    duty: Duty,
    node: Node,
    options: list[Choice],
    rows: Divide | None,
    positions: Sequence[Divide],
) -> list[Choice]:
    """Narrow an op's options to the axis's duty. Products must obey, and cheap ops may follow."""
    cuts = [choice for choice in options if isinstance(choice, Divide)]
    if not expert_count(node):
        return _of_kind(duty.kind, node, options, rows, positions)
    if SENT in node.rule.pairs:
        return _routed(duty, cuts, [rows] if duty.kind == "dp" else positions) or options
    by_expert: list[Choice] = [cut for cut in cuts if cut.factor == EXPERTS]
    if duty.experts and by_expert:
        return by_expert
    others = [choice for choice in options if choice not in by_expert]
    others = _of_kind(duty.kind, node, others, rows, positions)
    return others if duty.experts is False else by_expert + others


def _routed(duty: Duty, cuts: list[Divide], own: Sequence[Divide | None]) -> list[Choice]:
    """The options of an op on routed tokens. `own` is how the axis splits them elsewhere."""
    tokens = [cut for cut in cuts if cut.factor == TOKENS]
    if duty.kind != "tp":
        tokens = list(filter(None, own)) or tokens
    else:  # Positions come first, since the other axes may have left each rank a single row.
        tokens.sort(key=lambda cut: cut not in own)
    sent: list[Choice] = [cut._replace(factor=SENT) for cut in tokens]
    width = [cut for cut in cuts if cut.factor == WIDTH and duty.kind == "tp"]
    staying: list[Choice] = [*(width or tokens)]
    return sent if duty.experts else staying if duty.experts is False else sent + staying


def storage_for_duty(duty: Duty, readers: Sequence[Node], options: list[Choice]) -> list[Choice]:
    """The cuts of which a parameter must take one, if its products are split by its dims."""
    cuts = [choice for choice in options if isinstance(choice, Divide)]
    if duty.experts is not False and any(map(expert_count, readers)):
        return [cut for cut in cuts if duty.experts and cut.factor == "d0"]
    is_matrix = len({cut.factor for cut in cuts}) > 1
    is_split = duty.kind == "tp" and is_matrix and any(node.rule.flops for node in readers)
    return list(cuts) if is_split else []


def _of_kind(
    kind: str, node: Node, options: list[Choice], rows: Divide | None, positions: Sequence[Divide]
) -> list[Choice]:
    """The options that amount to data, tensor or context parallelism."""
    if kind == "dp":
        return [rows] if rows else options
    tokens = {cut.factor for cut in (rows, *positions) if cut}
    features: list[Choice] = [
        choice for choice in options if isinstance(choice, Divide) and choice.factor not in tokens
    ]
    if kind == "tp":
        return features if node.rule.flops and tokens and features else options
    if not node.rule.flops or not positions:
        # An op that needs all positions, such as a scan, may split anything else.
        others = [choice for choice in options if not choice or choice not in (rows, *positions)]
        return [*positions, *others]
    # Attention may trade its positions for heads, instead of gathering keys and values.
    return [*positions, *features] if head_count(node) else list(positions)
