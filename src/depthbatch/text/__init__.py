"""Text to tokens and back. Nothing here imports torch."""
