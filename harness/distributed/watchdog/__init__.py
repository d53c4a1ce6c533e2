"""Detects a rank that is stuck, dead or slow, and reports the line of code that the rank is at.

A thread in each rank (`heartbeat.py`) sends a `RankStatus` a few times a second to the rank's supervisor, which is its
parent process. A thread in each supervisor (`monitor.py`) passes these heartbeats to `hang_detector.py` and
`stragglers.py`, and shares failures with the other supervisors through the job's TCPStore (`notices.py`).
"""
