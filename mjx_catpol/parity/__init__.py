"""Compares a task with dm_control: single steps, initial states, returns, rollouts and frames."""
