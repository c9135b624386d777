"""The CPU back end: a scalar graph as a tape of SIMD instructions."""
