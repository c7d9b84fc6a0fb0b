"""What happens to each row in a step. The CPU's runner, the GPU's and `plan` all run this code.

A step's weights push everything else out of the processor's caches, so each NumPy call between
two stages costs microseconds. The rules are therefore plain loops, compiled by Numba, over one
`RunnerState`.
"""
