"""A solution by name and free of sizes, so that it carries over to another capture."""

from __future__ import annotations

from collections.abc import Mapping

from meshwright.rules.rule import Rule
from meshwright.rules.strategy import Choice, Divide, KeepPartial
from meshwright.search.problem.problem import Choices, Problem, Solution

# By vertex name, one word for each mesh axis: `repeat`, `rows`, `positions FACTOR`,
# `mirror FACTOR` (the positions, mirrored), `partial GROUP` or `divide FACTOR SPAN`, where SPAN
# counts the stretches between the factor's boundaries.
Decisions = Mapping[str, tuple[str, ...]]


def spell_out(problem: Problem, solution: Solution) -> Decisions:
    """Write a solution as words, by the name of each vertex that has a choice."""
    return {
        vertex.name: tuple(_word(problem, index, choice) for choice in choices)
        for index, (variable, choices) in enumerate(zip(problem.variables, solution))
        for vertex in variable.vertices
        if isinstance(vertex.freedom, Rule)
    }


def recall(problem: Problem, decisions: Decisions) -> dict[int, Choices]:
    """The choices of each variable that the decisions still cover."""
    known: dict[int, Choices] = {}
    for index, variable in enumerate(problem.variables):
        vertex = variable.vertices[0]
        if not isinstance(rule := vertex.freedom, Rule):
            known[index] = (None,) * len(problem.task.mesh.axis_sizes)
        elif words := decisions.get(vertex.name):
            possible: list[Choice] = [None, problem.batch_choice(index)]
            possible += [Divide(f, *span) for f in rule.sizes for span in problem.spans(index, f)]
            possible += map(KeepPartial, range(len(rule.linear)))
            meanings = {_span_word(problem, index, choice): choice for choice in possible}
            meanings |= {_word(problem, index, choice): choice for choice in possible}
            if any(word.startswith(("positions", "mirror")) for word in words):
                for plain, cut in problem.mirrored_choices(index).items():
                    meanings |= {f"positions {cut.factor}": plain, f"mirror {cut.factor}": cut}
            choices = tuple(meanings[word] for word in words if word in meanings)
            if len(choices) == len(words) and problem.strategy(index, choices):
                known[index] = choices
    return known


def _word(problem: Problem, variable: int, choice: Choice) -> str:
    is_rows = isinstance(choice, Divide) and choice == problem.batch_choice(variable)
    if is_rows:
        return "rows"
    if isinstance(choice, Divide) and choice.mirrored:
        return f"mirror {choice.factor}"
    if problem.task.duties and choice and choice in problem.mirrored_choices(variable):
        return f"positions {choice[0]}"
    return _span_word(problem, variable, choice)


def _span_word(problem: Problem, variable: int, choice: Choice) -> str:
    if choice is None:
        return "repeat"
    if isinstance(choice, KeepPartial):
        return f"partial {choice.group}"
    spans, span = problem.spans(variable, choice.factor), (choice.outer, choice.size)
    return f"divide {choice.factor} {spans.index(span)}" if span in spans else "rows"
