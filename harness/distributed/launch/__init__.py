"""Starts or joins the ranks, and supervises them until they exit.

The process that the user or an external launcher starts becomes a supervisor. The supervisor first connects to the
job's TCPStore (`cluster.py`). It then starts its ranks as child processes and watches them (`supervisor.py`), and may
start them again after a crash (`run.py`). Each child process runs `rank.py`.
"""
