"""`depthbatch calibrate`: what each depth and exit threshold costs and gains on given text.

passages ─► replies ─► forcing ─► sweep ─► intervals ─► choice ─► report
"""
