"""Large outputs reuse freed memory, and never memory that is still referenced."""

import torch

from workbench.ops.memory import empty

SHAPE = (1001, 523)


def test_freed_memory_is_reused_and_aligned():
    address = empty(SHAPE, torch.float32).data_ptr()
    assert address % 64 == 0
    assert empty(SHAPE, torch.float32).data_ptr() == address


def test_memory_is_not_reused_while_a_view_exists():
    views = [empty(SHAPE, torch.float32).fill_(1)[5:], empty(SHAPE, torch.float32).fill_(1).numpy()[::2]]
    for _ in range(3):
        empty(SHAPE, torch.float32).zero_()
    assert all((view == 1).all() for view in views)
