"""The options of a parallel run, and the default set of them."""

# ruff: noqa: RUF009  (`_option` makes a field, not a shared default)
from __future__ import annotations

import os
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Unpack, get_args

import torch

from meshwright.comm import job
from meshwright.mesh.cluster.files import read_config
from meshwright.search.schedule.pipeline_order import ScheduleName
from meshwright.train.config import modes
from meshwright.train.config import options as values
from meshwright.train.config.degrees import Degrees, degrees
from meshwright.train.config.keywords import ContextOptions
from meshwright.train.config.options import Check, at_least, flag, one_of, optional

BucketEnds = tuple[float, ...] | values.BucketEndsByGroup | None

_SEARCHES = (
    "dynamic_programming",
    "recursive_programming",
    "sharding_propagation",
    "integer_programming",
)
_OVERLAPS = ("all_group_parallel", "same_server_group_parallel", "no_group_parallel")
# These options have parsers of their own, for which a space or a minus sign is no underscore.
_PARSED_FROM_TEXT = ("memory_limit", "parallel_optimizer_threshold", "degrees")

# (switch, option, value): the switch is on exactly when the option has that value.
_SYNONYMS = (
    ("sharding_propagation", "search_mode", "sharding_propagation"),
    ("full_batch", "dataset_strategy", "full_batch"),
)


def _option(default: object, check: Check) -> Any:
    return field(default=default, metadata={"check": optional(check) if default is None else check})


@dataclass(frozen=True, init=False, repr=False)
class ParallelContext:
    """The options of `parallelize` and `plan`. Immutable, and checked when it is made.

    Each option is also an attribute. docs/modes.md gives the modes in which each has a meaning.

    Keyword Args:
        parallel_mode: "auto_parallel" searches for a plan, and "semi_auto_parallel" follows your
            layouts. "data_parallel", "hybrid_parallel" and "stand_alone" only run your own code.
        search_mode: The solver that looks for the plan.
        search_budget: Seconds after which the search returns the best plan so far.
        sharding_propagation: True is the same as `search_mode="sharding_propagation"`.
        device_num: The number of ranks. With it, a lone process plans as one rank of such a job.
        global_rank: The rank that such a process plans as.
        gradients_mean: In data and hybrid mode, take the mean of the ranks' losses, not their sum.
        loss_repeated_mean: Count a loss that several ranks hold once, not once for each.
        gradient_fp32_sync: Reduce low-precision gradients in float32.
        full_batch: Every rank passes the global batch instead of its own rows.
        dataset_strategy: For each input, how many pieces each of its dims comes in.
        parameter_broadcast: Start from rank 0's parameters and buffers.
        enable_all_reduce_fusion: Reduce gradients in buckets, not one by one.
        all_reduce_fusion_split_indices: The index of each bucket's last gradient.
        all_reduce_fusion_split_sizes: Where each bucket ends, in percent of the gradients' bytes.
        enable_parallel_optimizer: Shard parameters, gradients and optimizer state over their
            replicas, as ZeRO and FSDP do. None leaves it to the search.
        parallel_optimizer_threshold: Parameters of fewer bytes than this stay whole.
        optimizer_weight_shard_size: Shard within groups of so many replicas; -1 is all of them.
        optimizer_weight_shard_aggregated_save: Gather those shards before writing a checkpoint.
        grad_accumulation_step: The number of micro-batches in each `step`.
        grad_accumulation_shard: Reduce sharded gradients after each micro-batch, to save memory.
        pipeline_stages: The number of pipeline stages, or "auto".
        enable_alltoall: False reshards by all-gather and slicing only.
        communi_parallel_mode: Which groups' collectives may be in flight together.
        strategy_ckpt_save_file: Write the plan to this file.
        strategy_ckpt_load_file: Use the plan in this file instead of searching.
        group_ckpt_save_file: Write each communication group's name and ranks to this file.
        memory_limit: The memory of each rank, in bytes or as in "80GiB"; by default the device's.
        param_dtype: Compute in this dtype. Parameters and optimizer state keep their own.
        recompute: Which activations backward computes again. None leaves it to the search.
        fuse_loss: Compute a head and its cross-entropy in chunks, without keeping the logits. None
            does so where it pays.
        reshard_after_forward: True frees gathered parameters after forward (ZeRO-3), and False
            keeps them for backward (ZeRO-2). None leaves it to the search.
        pipeline_schedule: The order in which the stages run their micro-batches.
        pipeline_chunks: How many chunks of layers each stage holds, with the interleaved or the
            zero-bubble schedule.
        pipeline_cuts: The names of the modules at which the second and later stages begin.
        compile: Use `torch.compile` on the stretches between collectives.
        capture: "auto" runs each call as a program or eagerly. "always" insists on a program.
        degrees: How many ways each kind of parallelism goes, as in `{"dp": 32, "tp": 8}`. The
            kinds are "dp", "tp", "pp", "cp" and "ep", and one may be "auto".

    Raises:
        TypeError: A value has the wrong type.
        ValueError: An option or a value is unknown, an option has no meaning in the mode, or
            options contradict each other.

    Examples:
        >>> context = mw.ParallelContext(enable_parallel_optimizer=True, memory_limit="1GiB")
        >>> context.memory_limit
        1073741824
        >>> context.replace(memory_limit=None, recompute="full")
        ParallelContext(enable_parallel_optimizer=True, recompute='full')
    """

    parallel_mode: str = _option("auto_parallel", one_of(*modes.ALL))
    search_mode: str = _option("dynamic_programming", one_of(*_SEARCHES))
    search_budget: float | None = _option(None, values.seconds)
    sharding_propagation: bool = _option(False, flag)
    device_num: int | None = _option(None, at_least(1))
    global_rank: int | None = _option(None, at_least(0))
    gradients_mean: bool = _option(True, flag)
    loss_repeated_mean: bool = _option(True, flag)
    gradient_fp32_sync: bool = _option(True, flag)
    full_batch: bool = _option(False, flag)
    dataset_strategy: str | tuple[tuple[int, ...], ...] | None = _option(None, values.input_splits)
    parameter_broadcast: bool = _option(True, flag)
    enable_all_reduce_fusion: bool = _option(True, flag)
    all_reduce_fusion_split_indices: BucketEnds = _option(None, values.bucket_ends(at_least(0)))
    all_reduce_fusion_split_sizes: BucketEnds = _option(None, values.bucket_ends(values.percentage))
    enable_parallel_optimizer: bool | None = _option(None, flag)
    parallel_optimizer_threshold: int = _option(64 << 10, values.size)
    optimizer_weight_shard_size: int = _option(-1, values.group_size)
    optimizer_weight_shard_aggregated_save: bool = _option(False, flag)
    grad_accumulation_step: int = _option(1, at_least(1))
    grad_accumulation_shard: bool = _option(True, flag)
    pipeline_stages: int | str = _option(1, values.stage_count)
    enable_alltoall: bool = _option(True, flag)
    communi_parallel_mode: str = _option("all_group_parallel", one_of(*_OVERLAPS))
    strategy_ckpt_save_file: str | None = _option(None, values.path)
    strategy_ckpt_load_file: str | None = _option(None, values.path)
    group_ckpt_save_file: str | None = _option(None, values.path)
    memory_limit: int | None = _option(None, values.positive_size)
    param_dtype: torch.dtype | None = _option(None, values.float_type)
    recompute: str | None = _option(None, one_of("none", "selective", "alternate", "full"))
    fuse_loss: bool | None = _option(None, flag)
    reshard_after_forward: bool | None = _option(None, flag)
    pipeline_schedule: ScheduleName | None = _option(None, one_of(*get_args(ScheduleName)))
    pipeline_chunks: int | None = _option(None, at_least(1))
    pipeline_cuts: tuple[str, ...] | None = _option(None, values.module_names)
    compile: bool = _option(False, flag)
    capture: str = _option("auto", one_of("auto", "always"))
    degrees: Degrees | None = _option(None, degrees)

    # Integrations choose a mode unless the user has named one, even the default one. This is no
    # option, so it takes no part in comparisons.
    _names_mode = False

    def __init__(self, **options: Unpack[ContextOptions]) -> None:
        given: dict[str, Any] = {}
        for name, value in options.items():
            if name not in _OPTIONS:
                raise values.unknown("option", name, _OPTIONS)
            given[name] = _OPTIONS[name].metadata["check"](name, value)
        for switch, name, value in _SYNONYMS:
            _join_synonyms(given, switch, name, value)
        _join_stages(given)
        for name, option in _OPTIONS.items():
            object.__setattr__(self, name, given.get(name, option.default))
        if "parallel_mode" in given:
            object.__setattr__(self, "_names_mode", True)
        for name, value in self._changed().items():
            modes.require_meaningful(self.parallel_mode, name, value)
        for contradiction in self._contradictions():
            raise ValueError(contradiction)

    @staticmethod
    def mindspore() -> ParallelContext:
        """The defaults of MindSpore's auto-parallel context."""
        return ParallelContext(
            parallel_mode="stand_alone",
            gradients_mean=False,
            parameter_broadcast=False,
            enable_all_reduce_fusion=False,
            enable_parallel_optimizer=False,
            enable_alltoall=False,
        )

    @staticmethod
    def load(path: str | os.PathLike[str]) -> ParallelContext:
        """Read options from a file. Letter case matters only in paths and module names.

        Args:
            path: A TOML, JSON or YAML file with the options at its top level.

        Raises:
            OSError: The file cannot be read.
            TypeError: A value has the wrong type.
            ValueError: The file cannot be parsed, or its options are refused.
        """
        return load_context(path)

    def replace(self, **options: Unpack[ContextOptions]) -> ParallelContext:
        """A copy with some options changed.

        Args:
            **options: The options to change.

        Raises:
            TypeError: A value has the wrong type.
            ValueError: The options are refused, alone or beside those that are kept.
        """
        kept = self._changed()
        if self._names_mode:
            kept["parallel_mode"] = self.parallel_mode
        for switch, name, value in _SYNONYMS:
            if kept.get(name) == value and (switch in options or name in options):
                del kept[switch], kept[name]
        if self.degrees and "degrees" in options:
            kept.pop("pipeline_stages", None)
        kept.update(options)
        return ParallelContext(**kept)

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in self._changed().items())
        return f"ParallelContext({', '.join(options)})"

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OPTIONS}

    def _changed(self) -> dict[str, Any]:
        return {name: v for name, v in self._values().items() if v != _OPTIONS[name].default}

    @property
    def _is_planned(self) -> bool:
        return self.parallel_mode in modes.PLANNED

    @property
    def _may_shard(self) -> bool:
        if self.enable_parallel_optimizer is None:
            return self.parallel_mode == "auto_parallel"
        return self.enable_parallel_optimizer

    def _contradictions(self) -> Iterator[str]:
        changed = self._changed()
        splits = [name for name in changed if name.startswith("all_reduce_fusion_split")]
        if len(splits) > 1:
            yield f"{' and '.join(splits)} both place the buckets; keep one"
        if splits and not self.enable_all_reduce_fusion:
            yield f"{splits[0]} places buckets, so it needs enable_all_reduce_fusion=True"
        for name in ("optimizer_weight_shard_size", "reshard_after_forward"):
            if name in changed and not self._may_shard:
                yield f"{name}={changed[name]} needs enable_parallel_optimizer=True"
        if self.pipeline_schedule and self.pipeline_stages == 1:
            yield f"pipeline_schedule={self.pipeline_schedule!r} needs pipeline_stages above 1"
        yield from self._chunk_conflicts()
        if self.degrees and self.degrees.of("ep") != 1 and not self.enable_alltoall:
            yield "degrees sends tokens to experts with ep, so it needs enable_alltoall=True"
        if (ranks := self.device_num) is not None:
            if self.degrees and (why := self.degrees.misfit(ranks)):
                yield str(self.degrees.refusal(why, ranks))
            if (self.global_rank or 0) >= ranks:
                yield f"global_rank={self.global_rank} must be below device_num={ranks}"
            for name in ("pipeline_stages", "optimizer_weight_shard_size"):
                if isinstance(count := changed.get(name), int) and ranks % count:
                    yield f"{name}={count} must divide device_num={ranks}"

    def _chunk_conflicts(self) -> Iterator[str]:
        stages, schedule = self.pipeline_stages, self.pipeline_schedule

        def suits(each: int) -> bool:
            return schedule == "zero_bubble" or (each > 1) == (schedule == "interleaved")

        if (chunks := self.pipeline_chunks) and stages == 1:
            yield f"pipeline_chunks={chunks} needs pipeline_stages above 1"
        elif chunks and not suits(chunks):
            fitting = "'interleaved'" if chunks > 1 else "'1f1b', 'gpipe'"
            yield f"pipeline_chunks={chunks} needs pipeline_schedule={fitting} or 'zero_bubble'"
        if not self.pipeline_cuts:
            return
        made = len(self.pipeline_cuts) + 1
        if isinstance(stages, str) or stages == 1:
            yield "pipeline_cuts needs pipeline_stages to be a number above 1"
        elif made % stages or not suits(made // stages):
            yield (
                f"pipeline_cuts makes {made} chunks, but pipeline_stages={stages} needs {stages}, "
                "or a larger multiple with pipeline_schedule='interleaved' or 'zero_bubble'"
            )
        elif chunks and made != chunks * stages:
            yield f"pipeline_cuts gives a stage {made // stages}, not pipeline_chunks={chunks}"

    def _idle(self) -> Iterator[tuple[str, str]]:
        """The options that are set but have no effect, each with the reason."""
        changed = self._changed()
        if not self.gradients_mean and self._is_planned:
            yield "gradients_mean", f"{self.parallel_mode} always differentiates the global loss"
        for name in ("parallel_optimizer_threshold", "grad_accumulation_shard"):
            if name in changed and not self._may_shard:
                yield name, "nothing is sharded without enable_parallel_optimizer=True"


_OPTIONS = {option.name: option for option in fields(ParallelContext)}


def _join_synonyms(options: dict[str, Any], switch: str, name: str, value: str) -> None:
    chosen, on = options.get(name), options.get(switch)
    if on and chosen in (value, _OPTIONS[name].default, None):
        options[name] = value
    elif on or (on is False and chosen == value):
        raise ValueError(f"{switch}={on} contradicts {name}={chosen!r}; keep one")
    elif chosen == value:
        options[switch] = True


def _join_stages(options: dict[str, Any]) -> None:
    if given := options.get("degrees"):
        stages = options.get("pipeline_stages", "auto")
        if stages not in ("auto", given.of("pp")):
            raise ValueError(
                f"pipeline_stages={stages} contradicts degrees={given!r}, whose pp is "
                f"{given.of('pp')!r}; give the stages in degrees only"
            )
        options["pipeline_stages"] = given.of("pp")


def warn_of_idle_options(context: ParallelContext) -> None:
    for name, reason in context._idle():
        warnings.warn(f"{name}={getattr(context, name)!r} has no effect: {reason}", stacklevel=3)


def read_options(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The options in a file, spelled as keywords but not yet checked."""
    options: dict[str, Any] = {}
    for key, value in read_config(path).items():
        name = spelled(key)
        if name in options:
            raise ValueError(f"{path} gives {name} twice; keep one")
        options[name] = value if is_verbatim(name) else _normalised(value)
    return options


def load_context(path: str | os.PathLike[str], **overrides: Any) -> ParallelContext:
    """The context in a file, with `overrides` in place of the file's values."""
    options = read_options(path)
    try:
        return ParallelContext(**options | overrides)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{path}: {error}") from None


def is_verbatim(name: str) -> bool:
    """Whether an option's text keeps its letter case, spaces and minus signs."""
    return name.endswith("_file") or name in _PARSED_FROM_TEXT


def spelled(word: object) -> str:
    """The word as an option or a value is written in Python: `Data-Parallel` is `data_parallel`."""
    return str(word).strip().lower().replace("-", "_").replace(" ", "_")


def _normalised(value: object) -> object:
    if not isinstance(value, str):
        return value
    word = spelled(value)
    return {"true": True, "false": False}.get(word, word)


_DEFAULT = ParallelContext()


def get_parallel_context() -> ParallelContext:
    """The context that `parallelize` and `plan` use when they are given none.

    Each rank has its own, and `launch` and `simulate` hand the caller's on to their ranks.

    Examples:
        >>> mw.get_parallel_context().parallel_mode
        'auto_parallel'
    """
    context: ParallelContext = job.settings().get("context", _DEFAULT)
    return context


def resolve_context(context: ParallelContext | None, options: Mapping[str, Any]) -> ParallelContext:
    """The given context, or else the default one, with `options` in place of its own."""
    if context is not None and not isinstance(context, ParallelContext):
        raise TypeError(f"context must be a meshwright.ParallelContext, not {context!r}")
    return (context or get_parallel_context()).replace(**options)


def set_parallel_context(**options: Unpack[ContextOptions]) -> None:
    """Change some options of the default context. A call that fails changes nothing.

    Args:
        **options: Options of `ParallelContext`. The others stay as they are.

    Raises:
        TypeError: A value has the wrong type.
        ValueError: The options are refused, alone or beside those that are already set.

    Examples:
        >>> mw.set_parallel_context(grad_accumulation_step=4)
        >>> mw.get_parallel_context()
        ParallelContext(grad_accumulation_step=4)
        >>> mw.reset_parallel_context()
    """
    job.settings()["context"] = get_parallel_context().replace(**options)


def reset_parallel_context() -> None:
    """Return every option of the default context to its default.

    Examples:
        >>> mw.set_parallel_context(recompute="full")
        >>> mw.reset_parallel_context()
        >>> mw.get_parallel_context()
        ParallelContext()
    """
    job.settings().pop("context", None)
