"""`mjx-catpol benchmark`."""

import dataclasses
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from mjx_catpol.benchmark import cases, report
from mjx_catpol.benchmark.cases import Case
from mjx_catpol.benchmark.timing import Measurement, MeasurementError, measure_case
from mjx_catpol.commands import flags, output
from mjx_catpol.config.settings import validate_settings
from mjx_catpol.envs import names
from mjx_catpol.errors import UserError
from mjx_catpol.system import paths
from mjx_catpol.system.dm_control import require_dm_control

_CASE_TITLES = ("task", "work", "library", "batch")
_RESULT_TITLES = ("per second", "spread", "per CPU second", "first call (s)", "peak MB", "speedup")
_PEERS = frozenset(cases.LIBRARIES) - {cases.OWN_LIBRARY}


@dataclasses.dataclass(frozen=True)
class Flags:
    """Measure throughput against the installed peer libraries. Lists are comma-separated."""

    env: str = "cartpole_swingup,walker_walk"
    """Task names, or all."""
    work: str = "physics,draw,step,update,loop"
    """Workloads. physics: control steps. draw: frames. step: two control steps and a frame.
    update: one learner update. loop: training, in control steps. The first three need dm_control,
    which simulates their initial states."""
    batch_envs: str = "1,1024"
    """Batch sizes, in environments or frames."""
    peers: str = "all"
    """all, none, or some of dm_control, envpool, mjx, playground, warp, flax and gymnasium."""
    preset: Literal["auto", "paper", "gpu", "cpu", "debug"] = "auto"
    """The training preset of update and loop."""
    image_size: int = 64
    """Height and width of a frame, in pixels."""
    devices: int | None = None
    """Shard JAX batches over this many devices or CPU cores. By default only loop is sharded, as
    in training. update and gymnasium never are."""
    seconds: float = 2.0
    """Duration of each case's timing."""
    timeout: float = 600.0
    """Seconds after which a case is terminated."""
    plot: Path | None = None
    """Plot rate against batch size to this .png, .svg or .pdf file."""
    json: bool = False
    """Print one JSON document and nothing else."""


def main(argv: list[str]) -> int:
    """Measures each case and prints its row. Returns 1 if a case of this package failed."""
    args = flags.parse_flags(Flags, argv, "mjx-catpol benchmark")
    plot_path = args.plot and paths.check_output_path(args.plot, "--plot", paths.FIGURE_SUFFIXES)
    selected_cases = _select_cases(args)
    stream = sys.stderr if args.json else sys.stdout
    titles = (*_CASE_TITLES, *_RESULT_TITLES)
    widths = [
        max(len(case.task) for case in selected_cases),
        max(map(len, cases.WORKLOAD_UNITS)),
        max(map(len, cases.LIBRARIES)),
        *map(len, titles[3:]),
    ]
    print(output.format_table_header(titles, widths), file=stream)
    measurements: dict[Case, Measurement] = {}
    errors: dict[Case, str] = {}
    for case in selected_cases:
        try:
            measurements[case] = measure_case(case, args.timeout)
        except MeasurementError as error:
            errors[case] = str(error)
        print(
            output.format_table_row(_format_cells(case, measurements), widths),
            file=stream,
            flush=True,
        )

    machine = report.get_machine_info()
    print("\n" + _format_footer(machine, selected_cases, measurements, errors), file=stream)
    if args.json:
        results = [
            _make_json_result(case, measurements.get(case), errors.get(case))
            for case in selected_cases
        ]
        print(json.dumps({"machine": dataclasses.asdict(machine), "results": results}))
    if plot_path and measurements:
        report.plot_rates(measurements, plot_path)
    return int(any(case.library == cases.OWN_LIBRARY for case in errors))


def _select_cases(args: Flags) -> list[Case]:
    """Returns the cases that `args` requests, after validating `args` and the dependencies."""
    tasks = names.resolve_suite_tasks(args.env)
    workloads = flags.parse_choices("--work", args.work, cases.WORKLOAD_UNITS)
    peer_choices = flags.parse_choices("--peers", args.peers, _PEERS | {"all", "none"})
    try:
        batch_sizes = [flags.parse_count(text) for text in args.batch_envs.split(",")]
    except ValueError as error:
        raise UserError(f"--batch_envs: {error}") from None
    validate_settings({"devices": args.devices})
    if any(batch_size % (args.devices or 1) for batch_size in batch_sizes):
        raise UserError(f"--devices {args.devices} must divide each of --batch_envs")
    for flag, value in (
        ("--batch_envs", min(batch_sizes)),
        ("--image_size", args.image_size),
        ("--seconds", args.seconds),
        ("--timeout", args.timeout),
    ):
        if not 0 < value < 1e9:
            raise UserError(f"{flag} must be greater than 0 and less than 1e9, not {value}")
    if cases.DM_CONTROL_WORKLOADS.intersection(workloads):
        require_dm_control()
    for peer in sorted(_PEERS.intersection(peer_choices)):
        _require_peer(peer, workloads)

    options = cases.CaseOptions(
        image_size=args.image_size,
        preset=args.preset,
        duration_seconds=args.seconds,
        device_count=args.devices,
    )
    return list(
        cases.generate_cases(
            libraries={cases.OWN_LIBRARY, *(_PEERS if "all" in peer_choices else peer_choices)},
            workloads=workloads,
            tasks=tasks,
            batch_sizes=batch_sizes,
            options=options,
        )
    )


def _require_peer(peer: str, workloads: Sequence[str]) -> None:
    """Raises `UserError` unless `peer` implements one of `workloads` and is installed."""
    implementations = [entry for entry in cases.IMPLEMENTATIONS if entry.library == peer]
    supported = [implementation.workload for implementation in implementations]
    if not set(supported).intersection(workloads):
        raise UserError(
            f"--peers {peer} supports --work {','.join(supported)}, not {','.join(workloads)}"
        )
    if not all(implementation.is_installed for implementation in implementations):
        if peer == "envpool":
            hint = "envpool has no wheel for Python 3.15, so the peers extra omits it there"
        else:
            hint = f"install the {'gymnasium' if peer == 'gymnasium' else 'peers'} extra"
        raise UserError(f"--peers {peer} is not installed; {hint}")


def _format_cells(case: Case, measurements: Mapping[Case, Measurement]) -> list[str]:
    """Returns a case's row. A peer's speedup is this package's best rate over the peer's rate."""
    batch_size = "" if case.workload == "update" else str(case.batch_size)
    case_cells = [case.task, case.workload, case.library, batch_size]
    if case not in measurements:
        return [*case_cells, "failed", *[""] * (len(_RESULT_TITLES) - 1)]
    measurement = measurements[case]
    timing = measurement.timing
    own_rates = [
        result.timing.median_rate
        for other, result in measurements.items()
        if (other.task, other.workload) == (case.task, case.workload)
        and other.library == cases.OWN_LIBRARY
    ]
    has_speedup = case.library != cases.OWN_LIBRARY and own_rates
    return [
        *case_cells,
        _format_rate(timing.median_rate),
        f"{(timing.max_rate - timing.min_rate) / timing.median_rate:.0%}",
        _format_rate(timing.items_per_cpu_second),
        f"{timing.first_call_seconds:.1f}",
        f"{(measurement.peak_device_bytes or measurement.peak_host_bytes) / 1e6:,.0f}",
        f"{max(own_rates) / timing.median_rate:,.1f}x" if has_speedup else "",
    ]


def _format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _format_footer(
    machine: report.MachineInfo,
    selected_cases: Sequence[Case],
    measurements: Mapping[Case, Measurement],
    errors: Mapping[Case, str],
) -> str:
    """Returns the lines below the table: the machine, the peers' caveats and the errors."""
    devices = ", ".join(sorted({result.device_kind for result in measurements.values()}))
    versions = ", ".join(f"{name} {version}" for name, version in machine.versions.items())
    lines = [f"On {devices}; {machine.core_count} cores of {machine.cpu_model}; {versions}."]
    lines += dict.fromkeys(
        f"{case.library}: {case.implementation.caveat}."
        for case in selected_cases
        if case.implementation.caveat
    )
    lines += (
        f"{case.library}, {case.workload}, {case.task}, {case.batch_size}: {error}"
        for case, error in errors.items()
    )
    return "\n".join(lines)


def _make_json_result(
    case: Case, measurement: Measurement | None, error: str | None
) -> dict[str, Any]:
    """Returns one flat object: the case, and either its measurement or its error."""
    result = dataclasses.asdict(case) | {"caveat": case.implementation.caveat}
    if measurement is None:
        return result | {"error": error}
    fields = dataclasses.asdict(measurement)
    return result | fields.pop("timing")._asdict() | fields
