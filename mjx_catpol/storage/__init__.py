"""Reads, writes and migrates run directories."""
