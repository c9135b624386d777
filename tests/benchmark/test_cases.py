"""Tests the table of implementations, and the cases generated from it."""

import pkgutil

from mjx_catpol.benchmark import cases


def test_implementations_name_existing_factories():
    for implementation in cases.IMPLEMENTATIONS:
        assert callable(pkgutil.resolve_name(f"mjx_catpol.benchmark.{implementation.factory}"))


def test_generate_cases_clamps_and_deduplicates_batch_sizes():
    generated = cases.generate_cases(
        libraries={"dm_control", cases.OWN_LIBRARY},
        workloads=["physics", "update"],
        tasks=["walker_walk"],
        batch_sizes=[4, 8],
        options=cases.CaseOptions(
            image_size=64, preset="debug", duration_seconds=1, device_count=None
        ),
    )
    assert [(case.workload, case.library, case.batch_size) for case in generated] == [
        ("physics", cases.OWN_LIBRARY, 4),
        ("physics", cases.OWN_LIBRARY, 8),
        ("physics", "dm_control", 1),
        ("update", cases.OWN_LIBRARY, 1),
    ]
