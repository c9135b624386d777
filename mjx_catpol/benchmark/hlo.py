"""Counts the kernel launches in the text of an optimized HLO module."""

import functools
import re
from typing import NamedTuple

_KERNEL_OPCODES = ("fusion", "custom-call", "copy", "sort")
_CONTROL_FLOW_OPCODES = ("while", "conditional", "call")


class LaunchCounts(NamedTuple):
    """The work of one execution. A data-dependent loop's body, and every branch, counts once."""

    kernels: int
    dynamic_loops: int


def count_launches(module_text: str) -> LaunchCounts:
    """Returns the counts of a module's entry computation."""
    bodies = dict(re.findall(r"(?ms)^(?:ENTRY )?%([\w.-]+) [^\n]*\{\n(.*?)^\}", module_text))

    @functools.cache
    def count_computation(name: str) -> LaunchCounts:
        kernels = dynamic_loops = 0
        for opcode, rest in re.findall(
            r"(?m)^\s*(?:ROOT )?%\S+ = .*? ([a-z][\w-]*)\((.*)", bodies[name]
        ):
            kernels += opcode in _KERNEL_OPCODES
            if opcode not in _CONTROL_FLOW_OPCODES:
                continue
            trip_counts = re.findall(r'"known_trip_count":\{"n":"(\d+)"', rest)
            dynamic_loops += opcode == "while" and not trip_counts
            repeat_count = int(trip_counts[0]) if trip_counts else 1
            attributes = rest.partition("), ")[2].partition("metadata=")[0]
            for callee in filter(bodies.__contains__, re.findall(r"%([\w.-]+)", attributes)):
                counts = count_computation(callee)
                kernels += repeat_count * counts.kernels
                dynamic_loops += repeat_count * counts.dynamic_loops
        return LaunchCounts(kernels, dynamic_loops)

    return count_computation(re.findall(r"(?m)^ENTRY %([\w.-]+)", module_text)[0])
