"""The format of `report.json`, from which `lowerbench schema` makes `report.schema.json`.

Every later release must open today's reports. So within a schema version, a field is only ever
added, with a default; none is removed, renamed or given another meaning.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

SCHEMA_VERSION = 1

Variant = Literal["stock", "fixed"]
Status = Literal["ok", "lower_failed", "load_failed", "run_failed", "mismatch", "unverified"]
Count = Annotated[int, Meta(ge=0)]

VARIANTS: tuple[Variant, ...] = ("stock", "fixed")


class Failure(Struct, frozen=True, kw_only=True):
    """Why the status is not ok.

    `stage` is one of model, export, quantize, lower, write, inspect, load, run and compare. More
    may come. `cause` is one line. `file` and `line` place it in the model, if it can be placed.

    `origin` tells one way of failing from another. For a mismatch it is eager or quantized module
    (the program differs from that reference), export (the exported program differs from eager),
    quantization (quantizing alone loses the result), or stock (the program is clearly less exact
    than stock's). For a breach of a load rule it is the rule's name. It is no model where
    `lowerbench check` had none to compare the method with. More may come.
    """

    stage: str
    cause: str
    origin: str = ""
    file: str = ""
    line: int | None = None


class Part(Struct, frozen=True, kw_only=True):
    """The error of one part of an output, such as the scores beside boxes. See `Difference`."""

    name: str
    max_error: float | None = None
    sqnr_db: float | None = None


class Difference(Struct, frozen=True, kw_only=True):
    """How far the outputs are from a reference, at worst over all outputs.

    `max_error` is null if it is not finite. `sqnr_db` is null too if there is no error, or no
    signal. `top1_agreement` is a share from 0 to 1, and null unless the output is class scores.
    For float outputs, `max_share` is the largest error as a share of the output's range, and
    `rms_share` the RMS error as a share of its standard deviation. For labels, `label_share` is the
    share that differ. Where top-1 disagrees, `top1_margin` is the reference's largest lead of its
    own class over the other, as a share of the range of that input's scores. `parts` has each part
    of the outputs that are concatenated, or that hold several scales.
    """

    max_error: float | None = None
    sqnr_db: float | None = None
    top1_agreement: float | None = None
    max_share: float | None = None
    rms_share: float | None = None
    label_share: float | None = None
    top1_margin: float | None = None
    parts: tuple[Part, ...] = ()


class Accuracy(Struct, frozen=True, kw_only=True):
    """The comparison on `samples` inputs with eager and, if there is one, the quantized module.

    `precision` names the limits that were applied: fp32, fp16 or int8.
    A model that came already quantized has no `float_reference`, and its `eager` is empty.
    `held_out` counts the samples that did not calibrate, and is null if nothing was calibrated.
    `other_sizes` has the input shapes of each further call of a dynamic model. A fault whose RMS is
    below `unseen_share` of an output's standard deviation could have passed as rounding.
    """

    checked_on: str
    samples: Count
    eager: Difference
    quantized: Difference | None = None
    precision: str = ""
    float_reference: bool = True
    held_out: Count | None = None
    other_sizes: tuple[tuple[tuple[Count, ...], ...], ...] = ()
    unseen_share: float | None = None


class Fallback(Struct, frozen=True, kw_only=True):
    """Operators that stay on the CPU for one reason, from one source line.

    `boundary_bytes` is what they take from delegates and give to delegates, in one inference.
    `ms` is their time, where it was measured.
    """

    operator: str
    reason: str
    count: Count = 1
    modules: tuple[str, ...] = ()
    file: str = ""
    line: int | None = None
    boundary_bytes: Count = 0
    macs: Count = 0
    ms: float | None = None


class Stretch(Struct, frozen=True, kw_only=True):
    """One delegate call, or the CPU operators between two. `fallbacks` index the fallback list."""

    delegated: bool
    operators: Count
    macs: Count = 0
    fallbacks: tuple[Count, ...] = ()


class Delegation(Struct, frozen=True, kw_only=True):
    """Where the operators run. Stretches are in execution order, fallbacks most costly first.

    The counts leave out getitem, quantize, dequantize and arithmetic on sizes. MACs are those of
    convolutions, matrix products and attention.

    Only `lowerbench check` gives `backends`, one for each delegate call. It cannot count what is
    inside them, so it counts only the CPU's operators.
    """

    delegates: Count
    operators: Count
    delegated_operators: Count
    macs: Count = 0
    delegated_macs: Count = 0
    stretches: tuple[Stretch, ...] = ()
    fallbacks: tuple[Fallback, ...] = ()
    backends: tuple[str, ...] = ()

    @property
    def cpu_operators(self) -> int:
        return self.operators - self.delegated_operators

    @property
    def operator_share(self) -> float | None:
        if self.backends and self.operators:
            return None
        return self.delegated_operators / self.operators if self.operators else 1.0

    @property
    def mac_share(self) -> float | None:
        return self.delegated_macs / self.macs if self.macs else None


class Finding(Struct, frozen=True, kw_only=True):
    """What one of lowerkit's rules did.

    `kind` is one of rewritten, refused, copy, notice and violation. More may come.
    """

    rule: str
    kind: str
    operator: str
    reason: str
    module: str = ""
    file: str = ""
    line: int | None = None
    nbytes: int | None = None


class Latency(Struct, frozen=True, kw_only=True):
    """The time of one inference.

    `kind` is measured (on this machine), emulated (measured on a software driver), or estimated
    (by Vela, in `cycles`, without the CPU's share). More may come. For the first two, `ms` is the
    median of `runs` runs on `threads` threads, and `spread_ms` their interquartile range.

    The kind counted is no time, and its `ms` is 0. It has the `instructions` that one inference
    executed on one thread of an emulated `cpu`.
    """

    kind: str
    ms: float
    spread_ms: float | None = None
    runs: Count | None = None
    threads: Count | None = None
    cycles: Count | None = None
    instructions: Count | None = None
    cpu: str = ""


class Cost(Struct, frozen=True, kw_only=True):
    """Sizes. Each is null where the target does not have it.

    `planned_bytes` is ExecuTorch's memory plan. SRAM, DRAM (both the largest delegate's) and flash
    (the sum) are Vela's estimates. The MIL figures count Core ML's operators and their results.
    `lowering_seconds` is the CPU time that quantizing and lowering took, if the run timed anything.
    """

    pte_bytes: Count | None = None
    planned_bytes: Count | None = None
    sram_bytes: Count | None = None
    dram_bytes: Count | None = None
    flash_bytes: Count | None = None
    mil_operators: Count | None = None
    mil_bytes_written: Count | None = None
    lowering_seconds: float | None = None


class Memory(Struct, frozen=True, kw_only=True):
    """What the device needs in all for this program, without the runtime's own code and stack.

    These are sums, and nothing in `Cost` adds to them. On Ethos-U they hold under Vela's `mode` and
    `system_config`, and `scratch_bytes` is the NPU's working memory within them. With `at_least`,
    a delegate allocates more by itself. With `planned_in_dram`, ExecuTorch's planned memory is
    counted in DRAM, and without it where the scratch is.
    """

    sram_bytes: Count
    flash_bytes: Count
    dram_bytes: Count = 0
    scratch_bytes: Count | None = None
    mode: str = ""
    system_config: str = ""
    at_least: bool = False
    planned_in_dram: bool = False


class Port(Struct, frozen=True, kw_only=True):
    """One input or output of the `.pte`. For a dynamic one, `shape` is the largest.

    `dtype` is as torch names it; or Int, Double, Bool, String or Null for what is not a tensor.
    A quantized value q stands for `scale` * (q - `zero_point`).
    """

    name: str
    dtype: str
    shape: tuple[Count, ...] = ()
    dim_order: tuple[Count, ...] = ()
    dynamic: bool = False
    scale: float | None = None
    zero_point: int | None = None


class Signature(Struct, frozen=True, kw_only=True):
    """How to call the `.pte`, and the CPU `kernels` to link, as selective build names them."""

    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    kernels: tuple[str, ...] = ()


class Timed(Struct, frozen=True, kw_only=True):
    """The time of `count` like operators at one place. `moves_data` if they compute nothing.

    The place is empty for a delegate's own work, such as its transposes.
    """

    operator: str
    ms: float
    count: Count = 1
    module: str = ""
    file: str = ""
    line: int | None = None
    delegated: bool = False
    moves_data: bool = False
    cycles: Count | None = None


class Profile(Struct, frozen=True, kw_only=True):
    """Where the time goes, most costly first.

    `kind` is measured or emulated (by ExecuTorch's profiler), or estimated (from Vela's table of
    layers, which leaves out the CPU). More may come.
    """

    kind: str
    operators: tuple[Timed, ...] = ()

    @property
    def ms(self) -> float:
        return sum(timed.ms for timed in self.operators)

    @property
    def moving_share(self) -> float:
        return sum(timed.ms for timed in self.operators if timed.moves_data) / (self.ms or 1)


class Result(Struct, frozen=True, kw_only=True):
    """One model, lowered for one target, by stock ExecuTorch or with lowerkit's fixes.

    ok means that the outputs were compared and matched. `pte` and `log` are relative to the
    report's folder. `channels_last` is true if lowerbench converted the model. A part is null if
    the work stopped before it. A fixed variant is `same_as_stock` if its `.pte` has the same bytes:
    the two then share one check and one timing. `reduce_command` finds the cause of a failure.

    A result of `lowerbench check` has a `method`. Its `model` names the file, its variant is fixed
    whoever made that, and `constants` has what the file's constant methods return.
    """

    model: str
    target: str
    variant: Variant
    status: Status
    pte: str | None
    log: str | None = None
    channels_last: bool = False
    failure: Failure | None = None
    accuracy: Accuracy | None = None
    delegation: Delegation | None = None
    latency: Latency | None = None
    cost: Cost = Cost()
    findings: tuple[Finding, ...] = ()
    notes: tuple[str, ...] = ()
    signature: Signature | None = None
    memory: Memory | None = None
    profile: Profile | None = None
    same_as_stock: bool = False
    reduce_command: str | None = None
    method: str = ""
    constants: dict[str, str] = {}

    @property
    def key(self) -> tuple[str, str, str]:
        return self.model, self.target, self.variant

    @property
    def label(self) -> str:
        return "file" if self.method else self.variant

    @property
    def title(self) -> str:
        return f"{self.model} on {self.target}, {self.label}"

    @property
    def passes(self) -> bool:
        """Whether it is ok, or is a method with no model in which a check found no fault."""
        return self.status == "ok" or bool(self.failure and self.failure.origin == "no model")


class Machine(Struct, frozen=True, kw_only=True):
    """The computer that ran the models."""

    system: str = ""
    processor: str = ""
    cores: Count | None = None
    memory_bytes: Count | None = None


class Report(Struct, frozen=True, kw_only=True):
    """One run of lowerbench. Readers must ignore fields that they do not know.

    `complete` is false if the run was stopped, or skipped a model. `started` is in ISO 8601.
    A source `file` is relative to its package or to the run's working directory, or is a bare name.
    `versions` maps Python and each relevant package to its version. `misses` has a line for each
    fixed variant that is not ok, and for each threshold of the run that one missed.
    """

    schema_version: Annotated[int, Meta(ge=1, le=SCHEMA_VERSION)]
    generator: str = "lowerbench"
    complete: bool = True
    started: str = ""
    arguments: tuple[str, ...] = ()
    versions: dict[str, str] = {}
    machine: Machine = Machine()
    misses: tuple[str, ...] = ()
    results: tuple[Result, ...]

    @property
    def ok(self) -> bool:
        """Whether the run was complete, and every fixed variant is ok and met the thresholds."""
        verdicts = {result.passes for result in self.results if result.variant == "fixed"}
        return self.complete and verdicts == {True} and not self.misses
