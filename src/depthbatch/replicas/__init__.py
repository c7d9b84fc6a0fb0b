"""Several engines behind one endpoint, on Ray Serve. One front relays requests to replicas."""
