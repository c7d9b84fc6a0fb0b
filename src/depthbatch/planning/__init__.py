"""`depthbatch plan`: the real scheduler on a simulated clock, with costs measured here.

    probe ─► rehearsal ─► machine ─► simulation ─► outcomes ─► search, fleet ─► planner ─► report
                                      ├ repeats (the scheduler)
                                      └ runner ─► stepper

Only `probe` and `measure` import torch, so the processes that simulate start quickly.
"""
