"""Stored responses. They wrap the route from outside, so they work the same before replicas."""
