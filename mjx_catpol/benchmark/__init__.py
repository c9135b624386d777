"""Measures the throughput of this package and of the peer libraries that are installed."""
