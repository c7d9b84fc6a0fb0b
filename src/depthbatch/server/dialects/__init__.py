"""The wire formats. Each turns a body into a query, and events into a reply."""
