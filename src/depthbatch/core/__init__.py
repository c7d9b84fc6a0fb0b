"""Options, requests, results and errors: what every other package may import."""
