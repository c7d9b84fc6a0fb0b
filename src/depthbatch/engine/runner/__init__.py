"""A plan becomes tensors: rows move through the stages, exit, and are sampled."""
