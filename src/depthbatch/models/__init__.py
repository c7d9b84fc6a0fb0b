"""A file for each family of models, written against `kernels.interface.Ops`."""
