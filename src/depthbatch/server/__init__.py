"""HTTP: the OpenAI routes. This process imports no torch."""
