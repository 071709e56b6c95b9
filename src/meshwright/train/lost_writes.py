"""Warning of initial values that a constructor gave on `meta`, and that no initialiser repeats."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
import warnings
from collections.abc import Iterator

from torch import Tensor, nn

from meshwright.storage.pretrained import is_transformers_model

HF_INITIALISER = "initialize_weights"
INITIALISERS = ("reset_parameters", "_reset_parameters")
_WRITES = {name for name in vars(nn.init) if re.fullmatch("[a-z].*_", name)}
_WRITES |= {"zero_", "fill_", "copy_", "mul_", "div_", "add_"}
_WEIGHT = re.compile(r"\.(weight|bias)\b")


def warn_of_lost_writes(model: nn.Module, fresh: dict[Tensor, str], changed: list[str]) -> None:
    """Warn if a constructor set values on meta that the initialisers did not set again.

    `fresh` holds the tensors that were initialised, and `changed` names those that were written to
    more often on meta than by the initialisers.
    """
    # A Hugging Face model's initialiser overwrites its constructors' values on any device.
    theirs = {m for each in model.modules() if is_transformers_model(each) for m in each.modules()}
    owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in changed}
    lost = [n for n, owner in owners.items() if owner not in theirs and not _own_initialiser(owner)]
    # Torch does not count writes through `.data`, `trunc_normal_` on meta, or writes before a copy.
    # So the constructors' source is searched too.
    kinds = dict.fromkeys(map(type, _left_to_torch(model, fresh)))
    lines = (line for kind in kinds for line in _writing_lines(kind, "__init__", set()))
    if what := ", ".join(lost[:4]) or next((f"a layer at {line}" for line in lines), None):
        warnings.warn(
            f"The values given to {what} on meta are lost, and the layer's default ones are used. "
            "Set them in a reset_parameters() method of the module that holds the layer, or build "
            "the layer on a real device",
            stacklevel=5,
        )


def _own_initialiser(module: nn.Module) -> bool:
    methods = (getattr(module, name, None) for name in INITIALISERS)
    return is_transformers_model(module) or any(m and not _is_torchs(m) for m in methods)


def _is_torchs(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torch.")


def _left_to_torch(module: nn.Module, fresh: dict[Tensor, str]) -> Iterator[nn.Module]:
    """The modules whose parameters all start anew, with no initialiser above but torch's."""
    if not _own_initialiser(module):
        if {each in fresh for each in module.parameters()} == {True}:
            yield module
        for child in module.children():
            yield from _left_to_torch(child, fresh)


def _writing_lines(kind: type, method: str, seen: set[str]) -> Iterator[str]:
    """Where a method, or another that it names, is sure to write to a `weight` or a `bias`."""
    function = getattr(kind, method, None)
    if method in seen or not inspect.isfunction(function) or _is_torchs(function):
        return
    seen.add(method)
    try:
        source, first = inspect.getsourcelines(function)
        pending: list[ast.AST] = [ast.parse(textwrap.dedent("".join(source)))]
    except (OSError, SyntaxError):
        return
    while pending:
        node = pending.pop()
        if isinstance(node, ast.If) and "isinstance" not in ast.unparse(node.test):
            continue
        pending += ast.iter_child_nodes(node)
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "self":
            yield from _writing_lines(kind, node.attr, seen)
        elif isinstance(node, ast.Call | ast.Assign) and _WEIGHT.search(_written_by(node)):
            yield f"{function.__code__.co_filename}:{first + node.lineno - 1}"


def _written_by(node: ast.Call | ast.Assign) -> str:
    """The source of what an in-place call changes, or of where a new parameter is put."""
    if isinstance(node, ast.Assign):
        is_new = re.match(r"[\w.]*Parameter\(", ast.unparse(node.value))
        return ast.unparse(node.targets[0]) if is_new else ""
    called = ast.unparse(node.func)
    if called.rpartition(".")[2] not in _WRITES:
        return ""
    return " ".join([called, *map(ast.unparse, node.args[:1])])
