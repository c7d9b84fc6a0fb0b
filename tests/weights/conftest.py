import pytest
import torch


@pytest.fixture(autouse=True)
def seeded():
    """Random tensors are the same in every run, whichever tests came before."""
    torch.manual_seed(0)
