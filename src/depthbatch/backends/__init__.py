"""The arithmetic: one small interface, and a folder for each back end."""
