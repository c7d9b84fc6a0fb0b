"""Where each request's time went: measured in the engine, logged, and explained."""
