"""Keep a model usable in processes that fork after it has run."""

import os
from functools import cache

import torch


@cache
def register_fork_handler() -> None:
    """Limit forked children to one thread. OpenMP's threads do not survive a fork, so more would deadlock."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
