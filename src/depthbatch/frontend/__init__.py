"""Between a caller and the engine: templates, tokens, tools, and the engine's client."""
