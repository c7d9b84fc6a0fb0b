"""A file for each family of models, written against `backends.interface.Ops`."""
