"""Sizes the chunks of the training loop by their duration. Chunk sizes do not affect results."""

import math

from mjx_catpol.train.loop import WorkCounts

# Long enough to amortize the host's overhead, and short enough to respond to a signal.
_TARGET_CHUNK_SECONDS = 1.0
_MAX_GROWTH_FACTOR = 4.0
_MAX_LIMIT = 100_000

INITIAL_LIMITS = WorkCounts(steps=0, ticks=1, updates=1)


def adapt_limits(limits: WorkCounts, completed: WorkCounts, chunk_seconds: float) -> WorkCounts:
    """Returns the tick and update limits of the next chunk, for a duration of about one second.

    The two limits adapt independently, because their costs can differ by a factor of a thousand.
    A limit grows only if the last chunk reached it. `steps` is 0, for the caller to set.

    Args:
      limits: The limits of the last chunk.
      completed: The work that the last chunk completed.
      chunk_seconds: The duration of the last chunk.
    """
    scale = min(_TARGET_CHUNK_SECONDS / max(chunk_seconds, 1e-6), _MAX_GROWTH_FACTOR)

    def adapt_limit(limit: int, completed_count: int) -> int:
        if scale < 1:
            return max(int(completed_count * scale), 1) if completed_count else limit
        return min(math.ceil(limit * scale), _MAX_LIMIT) if completed_count == limit else limit

    return WorkCounts(
        steps=0,
        ticks=adapt_limit(limits.ticks, completed.ticks),
        updates=adapt_limit(limits.updates, completed.updates),
    )
