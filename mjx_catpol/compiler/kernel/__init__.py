"""The kernel back end: a scalar graph as one function of generated C, for a GPU or the host."""
