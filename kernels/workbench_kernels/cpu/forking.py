"""Fork detection: a forked process may inherit a thread pool without its threads."""

import multiprocessing
import os

# A list, so that importers see updates. A pool worker may first import this module after the fork.
forked: list[bool] = []
if multiprocessing.parent_process() and multiprocessing.get_start_method(allow_none=True) == "fork":
    forked.append(True)
os.register_at_fork(after_in_child=lambda: forked.append(True))
