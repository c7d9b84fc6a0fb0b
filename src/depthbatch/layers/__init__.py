"""The blocks that models are made of. Each loads itself from a name prefix, and runs on `Ops`."""
