"""The step loop, how it is put together, and the process boundary around it."""
