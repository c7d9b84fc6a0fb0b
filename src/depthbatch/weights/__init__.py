"""Where weights come from, and where their packed form is kept. Nothing here knows a model."""
