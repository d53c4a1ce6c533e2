"""Detects a rank that is stuck, dead or slow, and says where in the code it stands.

A thread in each rank (`heartbeat.py`) sends a `RankStatus` to the rank's supervisor a few times a second. A thread in
each supervisor (`monitor.py`) passes these heartbeats to `hang_detector.py` and `stragglers.py`, and shares failures
with the other supervisors through the store (`notices.py`).
"""
