"""Plain PyTorch, written to be read: the answers that other back ends are tested against."""
