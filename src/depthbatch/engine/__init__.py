"""The engine's process: the step loop, and the scheduler, cache and runner under it."""
