"""`depthbatch calibrate`: what each depth and exit threshold costs and gains on given text.

passages ─► forcing ─► sweep ─► intervals ─► choice ─► report
"""
