"""Writes docs/api.md from the docstrings: `make api`."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import griffe

import meshwright
from meshwright.train.config.keywords import ContextOptions

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs" / "api.md"

SECTIONS = {
    "Training": "parallelize ParallelModule Stats full_state_dict annotate layerwise_parallel",
    "Trainers": "parallelize_trainer LightningStrategy",
    "Options": "ParallelContext get_parallel_context set_parallel_context reset_parallel_context",
    "Checkpoints": "save load export PerRank PendingSave",
    "Planning": "plan Plan Cluster",
    "Ranks": "init rank world_size launch simulate trace Trace Event",
    "Meshes and layouts": "Mesh Layout Shard Replicate Partial show",
    "Sharded tensors": "ShardedTensor shard_tensor from_local reshard reshape local_map empty "
    "zeros ones full rand randn set_random_mode to_dtensor from_dtensor",
    "Collectives": "all_reduce reduce_scatter all_gather all_to_all broadcast barrier send recv "
    "Handle",
    "Op rules": "register_rule validate_rule strict",
    "Errors and warnings": "CaptureError MemoryLimitError CollectiveError CheckpointError "
    "RuleError FallbackError FallbackWarning",
}
# Calls return these, but users never make one, so `meshwright` does not export them.
RESULTS = {
    "ParallelModule": "train.module",
    "Stats": "train.stats",
    "PendingSave": "checkpoint.saving",
    "Trace": "comm.trace",
    "Event": "comm.trace",
    "Handle": "comm.collectives.running",
}
HOMES = meshwright._HOMES | RESULTS
# Members without an underscore that are for the package's own use, or just as in torch.
LEFT_OUT = {
    "CaptureError": "because",
    "Cluster": "for_job links mesh_shapes",
    "Layout": "bind of smallest_shape",
    "Mesh": "axis_index group_along",
    "ParallelModule": "apply load_state_dict state_dict train",
    "PendingSave": "start",
    "ShardedTensor": "data",
    "Stats": "count_eager",
}
OPENING = """\
# API reference

Look up any public name here, with its arguments, its errors and an example. This page is made from
the docstrings by `make api`, so `help(mw.parallelize)` shows the same. The tests run every example,
after these imports:

```python
import torch
from torch import nn

import meshwright as mw
```

Most examples get their ranks from [`mw.simulate`](#simulate), so they run in one process.
"""


@cache
def _package() -> griffe.Module:
    return griffe.load("meshwright", search_paths=[ROOT / "src"], docstring_parser="google")


def entries(name: str) -> Iterator[tuple[str, griffe.Object]]:
    """A public name, and then its public methods and properties."""
    item = _package()[f"{HOMES[name]}.{name}"]
    yield name, item
    for member in item.members.values() if item.is_class else ():
        is_public = member.name == "__getitem__" or not member.name.startswith("_")
        is_code = member.is_function or "property" in member.labels
        if is_public and is_code and member.name not in LEFT_OUT.get(name, "").split():
            yield f"{name}.{member.name}", member


def parameters(item: griffe.Object) -> list[griffe.Parameter]:
    """What a user passes. A class that users do not construct documents no arguments."""
    if item.is_class:
        if not re.search("^(Keyword )?Args:", item.docstring.value, re.M):
            return []
        item = item.members.get("__new__") or item.members["__init__"]
    found = [] if item.is_attribute else item.parameters
    return [each for each in found if each.name not in ("self", "cls")]


def page() -> str:
    parts = [OPENING, "| Subject | Names |\n|---|---|"]
    for title, names in SECTIONS.items():
        links = (f"[`{name}`](#{_anchor(_title(*next(entries(name))))})" for name in names.split())
        parts[-1] += f"\n| [{title}](#{_anchor(title)}) | {', '.join(links)} |"
    for title, names in SECTIONS.items():
        parts.append(f"## {title}")
        for name in names.split():
            parts += (part for entry in entries(name) for part in _entry(*entry))
    return "\n\n".join(part.strip() for part in parts) + "\n"


def _title(name: str, item: griffe.Object) -> str:
    # Anchors ignore case, so the word tells `Plan` from `plan`.
    return f"class `{name}`" if item.is_class else f"`{name}`"


def _anchor(title: str) -> str:
    return title.replace("`", "").lower().replace(" ", "-")


def _entry(name: str, item: griffe.Object) -> Iterator[str]:
    yield f"{'####' if '.' in name else '###'} {_title(name, item)}"
    if signature := _signature(name, item):
        yield f"```py\n{signature}\n```"
    for section in item.docstring.parse(warnings=False, returns_multiple_items=False):
        kind, value = section.kind.value, section.value
        if kind == "text":
            yield re.sub(r"docs/([\w-]+\.md)", r"[docs/\1](\1)", value)
        elif kind == "examples":
            yield from (f"```pycon\n{text}\n```" for _, text in value)
        elif kind in ("returns", "yields"):
            yield f"**{kind.title()}:** {value[0].description}"
        elif kind == "raises":
            yield _table(["Raises", "When"], [(e.annotation, e.description) for e in value])
        elif kind == "other parameters":
            yield _table(["Option", "Default", "Meaning"], [_option(each) for each in value])
        else:
            head = {"parameters": "Argument", "attributes": "Attribute"}[kind]
            yield _table([head, "Meaning"], [(each.name, each.description) for each in value])


def _signature(name: str, item: griffe.Object) -> str:
    owner, _, member = name.rpartition(".")
    shown = member if owner and "staticmethod" not in item.labels else f"mw.{name}"
    if item.is_attribute:
        return f"{shown}: {item.annotation}"
    words = []
    for each in parameters(item):
        stars = {"variadic positional": "*", "variadic keyword": "**"}.get(each.kind.value, "")
        if each.kind.value == "keyword-only" and not any(word[0] == "*" for word in words):
            words.append("*")
        default = "" if stars or each.default is None else f" = {each.default}"
        words.append(f"{stars}{each.name}: {each.annotation}{default}")
    if item.is_class and not words:
        errors = [str(base) for base in item.bases if str(base).endswith(("Error", "Warning"))]
        return f"class {name}({errors[0]})" if errors else ""
    result = "" if item.is_class else f" -> {item.returns}"
    if any("contextmanager" in str(each.value) for each in item.decorators):
        result = result.replace("Iterator", "ContextManager")
    if len(line := f"{shown}({', '.join(words)}){result}") <= 88:
        return line
    return f"{shown}(\n" + "".join(f"    {word},\n" for word in words) + f"){result}"


def _option(option: griffe.DocstringParameter) -> tuple[str, str, str]:
    default = getattr(meshwright.ParallelContext(), option.name)
    words = re.findall(r"Literal\[(.*?)]", str(ContextOptions.__annotations__[option.name]))
    words = re.findall(r"'(\w+)'", " ".join(words))
    unsaid = not all(f'"{word}"' in option.description for word in words)
    choices = f" Values by name: {', '.join(f'`{word}`' for word in words)}." if unsaid else ""
    return option.name, f"`{default}`", option.description + choices


def _table(heads: list[str], rows: list[tuple[object, ...]]) -> str:
    lines = [heads, *([f"`{first}`", *rest] for first, *rest in rows)]
    first, *others = (f"| {' | '.join(line)} |".replace("\n", " ") for line in lines)
    return "\n".join([first, "|---" * len(heads) + "|", *others])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
