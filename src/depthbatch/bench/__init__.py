"""`depthbatch bench`: traffic, the load generator and its reports.

    files ─► datasets ─► traffic ─► schedule ─► http | inprocess ─► figures ─► report
              scenario ───┘            └───────── experiment ─────────┘         ├► terminal
                                                                                └► page

`http` imports no torch and `inprocess` no web library. Nothing else imports either kind.
"""
