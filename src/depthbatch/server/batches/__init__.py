"""Batch jobs: OpenAI's file and batch routes, and `run-batch`."""
