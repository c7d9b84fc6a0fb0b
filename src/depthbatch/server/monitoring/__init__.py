"""What an operator sees: the request log, metrics and the live page."""
