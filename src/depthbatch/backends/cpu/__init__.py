"""Vector kernels for the CPU, compiled by Numba.

`backend` records a stage as a program of operations, and `threads` replays it. Each kernel file
holds the record of an operation's arguments, how it splits into tasks, and how a task runs.

Every sum has one order, fixed by the model's shape and the vector width. Nothing here may use
fast-math, or choose its arithmetic by the number of rows.
"""
