"""The problem that solvers see: variables with candidates, their costs, and the nets between."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from meshwright.graph.follow import position_trail
from meshwright.graph.graph import Value
from meshwright.mesh.cluster.hardware import Link
from meshwright.mesh.mesh import Mesh
from meshwright.rules.rule import Rule
from meshwright.rules.strategy import Choice, Divide, Strategy, axis_choices, strategy_for
from meshwright.search.cost.costs import Costs, local_bytes
from meshwright.search.problem.duties import options_for_duty, storage_for_duty
from meshwright.search.problem.liveness import held_at_peak
from meshwright.search.problem.nets import Net, NetCosts, Port
from meshwright.search.problem.spans import Boundaries, Factor, Span
from meshwright.search.problem.task import Task
from meshwright.search.problem.vertices import Role, Vertex, list_ends, list_vertices

Choices = tuple[Choice, ...]  # one per mesh axis
Solution = list[Choices]  # one per variable

# Values that live only briefly still count a little, since the largest of them sets the peak.
# All of them together count as this many.
_PASSING_VALUES = 10
# Unasked, the search tries mirrored cuts only if causal attention is this much of the arithmetic.
_CAUSAL_SHARE = 0.1


@dataclass(frozen=True)
class Variable:
    """One decision, for all the vertices that repeated blocks make alike."""

    vertices: list[Vertex]
    # For each output, how many times its bytes are surely alive at the peak.
    held: list[float]

    @cached_property
    def runs(self) -> int:
        return sum(vertex.repeats for vertex in self.vertices)


class OwnCost(NamedTuple):
    """What a variable costs, moves aside."""

    seconds: float
    held_bytes: float
    # `held_bytes` plus a share of the bytes that it holds at other times than the peak.
    weight: float


class Problem:
    """A task as one choice for each variable and mesh axis. Variables go by their index."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.vertices = list_vertices(task)
        groups: dict[Hashable, list[Vertex]] = defaultdict(list)
        for vertex in self.vertices:
            groups[vertex.key].append(vertex)
        self.variable_of = {v: index for index, group in enumerate(groups.values()) for v in group}
        self.producers = {
            value: (vertex, position)
            for vertex in self.vertices
            for position, value in enumerate(vertex.outputs)
            if value is not None
        }
        self.users: dict[Value, list[tuple[Vertex, int]]] = defaultdict(list)
        for vertex in self.vertices:
            for position, value in enumerate(vertex.inputs):
                self.users[value].append((vertex, position))
        # What each value is a view of, or the value itself.
        self.bases: dict[Value, Value] = {value: value for value in self.producers}
        for node in task.graph.nodes:
            if node.rule.view:
                self.bases.update((value, self.bases[node.inputs[0]]) for value in node.results)
        held = held_at_peak(task, self.bases)
        self.variables = [
            Variable(group, [sum(held.get(v, 0.0) for v in column) for column in _outputs(group)])
            for group in groups.values()
        ]
        self._nets = self._list_nets()
        self._leaders = self._find_leaders()
        self._bind()

    def on(self, mesh: Mesh, links: tuple[Link, ...]) -> Problem:
        """Move this problem, which must have no pins, to another mesh without walking the graph."""
        moved, axes = copy(self), tuple(range(len(links)))
        moved.task = self.task.on(mesh, links)
        ends = {end.name: end for end in list_ends(moved.task)}
        moved.variables = [
            replace(each, vertices=[ends[end.name] for end in each.vertices])
            if each.vertices[0].role in (Role.SOURCE, Role.SINK)
            else each
            for each in self.variables
        ]
        moved._nets = {
            regather: {net._replace(stays=net.stays and axes): count for net, count in nets.items()}
            for regather, nets in self._nets.items()
        }
        moved._bind()
        return moved

    def _bind(self) -> None:
        """Set up all that depends on the mesh."""
        self.costs = Costs(self.task)
        self.net_costs = NetCosts(self.task, self.costs)
        self._boundaries = Boundaries(self._same_dims())
        self._strategies: dict[tuple[Rule, Choices], Strategy | None] = {}
        self._options: dict[tuple[int, int], list[Choice]] = {}
        self._own_costs: dict[tuple[int, Choices], OwnCost] = {}

    def share_prices(self, other: Problem) -> None:
        """Use what is known of another graph for the same model, on the same mesh."""
        self._strategies = other._strategies
        self.net_costs.share_prices(other.net_costs)
        self.costs.share_prices(other.costs)

    @property
    def least_bytes(self) -> float:
        """What a rank would hold if everything were split evenly."""
        outputs = (zip(each.vertices[0].outputs, each.held) for each in self.variables)
        held = sum(value.nbytes * times for pairs in outputs for value, times in pairs if value)
        return held / self.task.mesh.size

    def nets(self, regather: bool) -> dict[Net, float]:
        """Each net and how often it occurs. With `regather`, backward repeats its moves."""
        return self._nets[regather]

    def kept_for_backward(self, net: Net) -> float:
        """How many of the net's gathered parameters a rank keeps, unless it regathers."""
        makers = self.variables[net.producer.variable].vertices
        users = (self.variables[user].vertices[0] for user, _ in net.users)
        if makers[0].role is not Role.PARAMETER or not any(u.origin.backward for u in users):
            return 0.0
        count = self._nets[False][net] / self.task.once_per_step
        return count / self.task.pipeline.stages if self.task.pipeline else count

    def spans(self, variable: int, factor: str) -> list[Span]:
        """The parts of this factor that may be split."""
        rule = self.variables[variable].vertices[0].freedom
        if not isinstance(rule, Rule) or factor not in rule.sizes or factor in rule.whole:
            return []
        factor = rule.pairs[factor][0] if factor in rule.pairs else factor
        return self._boundaries.spans(((variable, factor), rule.sizes[factor]))

    def agreed(self, solution: Solution) -> Solution:
        """The solution with one choice for all the ops that share private values.

        Their nets' costs already ask for that, but a solver may have been left no way to obey.
        """
        return [solution[self._leaders.get(index, index)] for index in range(len(solution))]

    def options(self, variable: int, axis: int) -> list[Choice]:
        """What the axis may do for this variable. Splitting its rows comes first."""
        if (variable, axis) not in self._options:
            self._options[variable, axis] = self._list_options(variable, axis)
        return self._options[variable, axis]

    def _list_options(self, variable: int, axis: int) -> list[Choice]:
        vertex, ranks = self.variables[variable].vertices[0], self.task.mesh.axis_sizes[axis]
        if not isinstance(rule := vertex.freedom, Rule) or ranks == 1:
            return [None]
        spans = {name: self.spans(variable, name) for name in rule.sizes}
        if not self.task.constraints:  # a user's layout may cut anywhere
            spans = {name: _useful(spans[name], ranks) for name in spans}
        found = axis_choices(rule, spans)
        if vertex.node is None:
            return self._storage_options(vertex, axis, found)
        if rows := self.batch_choice(variable):
            found = [rows, *(choice for choice in found if choice != rows)]
        mirrored = self.mirrored_choices(variable) if self._mirrors else {}
        if not self.task.duties:
            return [*found, *mirrored.values()]
        duty, positions = self.task.duties[axis], self.position_choices(variable)
        found = options_for_duty(duty, vertex.node, found, rows, positions)
        return [mirrored.get(choice, choice) for choice in found] if duty.kind == "cp" else found

    def _storage_options(self, parameter: Vertex, axis: int, found: list[Choice]) -> list[Choice]:
        """Narrow a parameter's options, of which the first keeps it whole, as the user demands."""
        if self.task.duties:
            views = (value for value, base in self.bases.items() if base is parameter.outputs[0])
            readers = [user.node for value in views for user, _ in self.users[value] if user.node]
            if cuts := storage_for_duty(self.task.duties[axis], readers, found):
                return cuts
        if not self.task.demands.shard_storage:
            return found
        stays = self.axes_that_stay(parameter)
        if axis not in stays:
            return found[1:] or found
        return [None] if len(stays) == len(self.task.links) else found

    def strategy(self, variable: int, choices: Choices) -> Strategy | None:
        freedom = self.variables[variable].vertices[0].freedom
        if isinstance(freedom, Strategy):
            return freedom
        if (freedom, choices) not in self._strategies:
            self._strategies[freedom, choices] = strategy_for(freedom, self.task.mesh, choices)
        return self._strategies[freedom, choices]

    def chosen(self, solution: Solution) -> list[Strategy]:
        strategies = [self.strategy(variable, choices) for variable, choices in enumerate(solution)]
        assert None not in strategies
        return list(filter(None, strategies))

    def batch_choice(self, variable: int) -> Divide | None:
        """The choice that splits this variable's rows, if it has rows that can be split."""
        vertex = self.variables[variable].vertices[0]
        if vertex.node is None or not isinstance(vertex.freedom, Rule):
            return None
        parts = self.task.batch.factors.get(vertex.node, ())
        return next((part for part in parts if part.factor not in vertex.node.rule.whole), None)

    def position_choices(self, variable: int) -> list[Divide]:
        """The choices that split this variable's sequences. Attention's scores have two."""
        vertex = self.variables[variable].vertices[0]
        if vertex.node is None or not isinstance(vertex.freedom, Rule):
            return []
        parts = position_trail(self.task.graph).factors.get(vertex.node, ())
        return [part for part in parts if part.factor not in vertex.node.rule.whole]

    def mirrored_choices(self, variable: int) -> dict[Choice, Divide]:
        """For each choice that splits the sequences, the one that balances causal attention."""
        plain = self.position_choices(variable)
        pairs = self._rule(variable).pairs if plain else {}
        plain += [
            c._replace(factor=name) for name in pairs for c in plain if c.factor == pairs[name][0]
        ]
        return {choice: choice._replace(mirrored=True) for choice in plain}

    @cached_property
    def _mirrors(self) -> bool:
        """Whether mirrored cuts are worth the solvers' time."""
        task = self.task
        fixed = (each.freedom for each in self.vertices if isinstance(each.freedom, Strategy))
        if any(s and any(split.mirrored for split in s.dims) for f in fixed for s in f.outputs):
            return True
        flops = [(node.rule.flops * node.repeats, node.rule.causal) for node in task.graph.nodes]
        causal = sum(count for count, is_causal in flops if is_causal)
        if task.duties:
            return causal > 0
        return task.rows < task.mesh.size and causal > _CAUSAL_SHARE * sum(n for n, _ in flops)

    def own_cost(self, variable: int, choices: Choices) -> OwnCost:
        if (cost := self._own_costs.get((variable, choices))) is None:
            vertices, held = self.variables[variable].vertices, self.variables[variable].held
            vertex, strategy = vertices[0], self.strategy(variable, choices)
            assert strategy is not None
            outputs = zip(vertex.outputs, strategy.outputs)
            sizes = [local_bytes(value, s) if value and s else 0 for value, s in outputs]
            surely = sum(size * times for size, times in zip(sizes, held))
            if node := vertex.node:
                seconds = self.costs.compute(node, strategy) + self.costs.exchanges(node, strategy)
                passing = 0.0 if node.rule.view else _PASSING_VALUES / max(len(self.vertices), 100)
            elif vertex.role is Role.PARAMETER:
                (value,), (sharding,) = vertex.outputs, strategy.outputs
                assert value is not None and sharding is not None
                trained = bool(vertex.inputs)
                seconds = self.costs.optimizer(self.task.stored(value), sharding, trained)
                seconds *= self.task.once_per_step
                passing = float(trained)  # its gradient
            else:
                seconds = passing = 0.0
            count = len(vertices)
            cost = OwnCost(
                seconds * self.variables[variable].runs,
                surely,
                surely + passing * count * sum(sizes),
            )
            self._own_costs[variable, choices] = cost
        return cost

    def axes_that_stay(self, parameter: Vertex) -> tuple[int, ...]:
        """The axes over which the parameter may not be gathered."""
        task, value = self.task, parameter.outputs[0]
        if parameter.name in task.pinned:
            return (
                task.constraints[parameter.name].split_axes
                if parameter.name in task.constraints
                else ()
            )
        axes = range(len(task.links))
        large = value is not None and task.stored(value).nbytes >= task.demands.storage_threshold
        if not large or task.demands.shard_storage is False:
            return tuple(axes)
        return tuple(a for a in axes if task.storage_axes and a not in task.storage_axes)

    def _list_nets(self) -> dict[bool, dict[Net, float]]:
        """The nets and how often each occurs, without and with regathering."""
        found: Counter[tuple[Net, frozenset[tuple[int, int, bool]]]] = Counter()
        for value, (vertex, position) in self.producers.items():
            users = self.users[value]
            base = self.producers[self.bases[value]][0]
            stays = self.axes_that_stay(base) if base.role is Role.PARAMETER else ()
            is_gradient = all(user.role is Role.PARAMETER for user, _ in users)
            bucketed = vertex.role is Role.PARAMETER or is_gradient
            producer = Port(self.variable_of[vertex], position)
            private = vertex.node is not None and position in vertex.node.rule.private
            net = Net(producer, (), self.task.wire_itemsize(value), bucketed, stays, private)
            uses = frozenset([(self.variable_of[u], slot, u.origin.backward) for u, slot in users])
            found[net, uses] += vertex.repeats
        nets: dict[bool, dict[Net, float]] = {False: defaultdict(float), True: defaultdict(float)}
        for (net, uses), count in found.items():
            forward = {Port(v, slot) for v, slot, is_backward in uses if not is_backward}
            backward = {Port(v, slot) for v, slot, is_backward in uses if is_backward}
            # Without regathering, a parameter is gathered once for all passes and micro-batches.
            maker = self.variables[net.producer.variable].vertices[0]
            once = count * self.task.once_per_step if maker.role is Role.PARAMETER else count
            served = (
                (False, forward | backward, once),
                (True, forward, count),
                (True, backward, count),
            )
            for regather, ports, times in served:
                if ports:
                    nets[regather][net._replace(users=tuple(sorted(ports)))] += times
        return nets

    def _find_leaders(self) -> dict[int, int]:
        """For each variable that shares private values, the one among them that computes most."""
        teams: dict[int, set[int]] = {}
        for net in (net for net in self._nets[False] if net.private):
            members = {port.variable for port in (net.producer, *net.users)}
            team = members.union(*(teams.get(member, ()) for member in members))
            teams.update(dict.fromkeys(team, team))
        flops = {member: self._rule(member).flops for member in teams}
        return {member: max(sorted(team), key=flops.__getitem__) for member, team in teams.items()}

    def _rule(self, variable: int) -> Rule:
        rule = self.variables[variable].vertices[0].freedom
        assert isinstance(rule, Rule)
        return rule

    def _same_dims(self) -> Iterator[tuple[list[Factor], list[Factor]]]:
        """Pairs of dims that are one and the same, each as a list of its factors."""
        for member, leader in self._leaders.items():
            rule = self._rule(member)
            for name, size in rule.sizes.items():
                if name not in rule.whole:
                    yield [((member, name), size)], [((leader, name), size)]
        for net in self._nets[False]:
            produced = self._factors(net.producer, output=True)
            for user in net.users:
                yield from zip(produced, self._factors(user, output=False))

    def _factors(self, port: Port, output: bool) -> list[list[Factor]]:
        freedom = self.variables[port.variable].vertices[0].freedom
        if isinstance(freedom, Rule):
            dims = (freedom.outputs if output else freedom.inputs)[port.position] or ()
            return [[((port.variable, name), freedom.sizes[name]) for name in dim] for dim in dims]
        sharding = (freedom.outputs if output else freedom.inputs)[port.position]
        assert sharding is not None
        # Each use of a fixed end stands alone, lest equal shapes tie unrelated dims together.
        return [[(object(), part.size) for part in split.segments] for split in sharding.dims]


def _outputs(group: Sequence[Vertex]) -> Iterator[tuple[Value | None, ...]]:
    return zip(*(vertex.outputs for vertex in group))


def _useful(spans: list[Span], ranks: int) -> list[Span]:
    """Drop inner spans too short for all ranks, and the whole if some span divides evenly."""
    if len(spans) < 2:
        return spans
    first, *inner, whole = spans
    useful = [first, *(span for span in inner if span[1] >= ranks)]
    return useful if any(size % ranks == 0 for _, size in useful) else [*useful, whole]
