"""A runner for a device that works through a queue, so that it never waits for Python."""
