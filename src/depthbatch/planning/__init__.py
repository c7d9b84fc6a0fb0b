"""`depthbatch plan`: the real scheduler on a simulated clock, with costs measured here.

    probe ─► rehearsal ─► machine ─► simulation ─► outcomes ─► search, fleet ─► planner ─► report
                                      ├ repeats (the scheduler)
                                      └ simulated_runner (the runner's rules)

Only `probe` and `measure` load the model, so the processes that simulate start quickly.
"""
