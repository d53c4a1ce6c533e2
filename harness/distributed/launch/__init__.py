"""Starts or joins the ranks, and supervises them until they exit.

The process that the user or an external launcher starts becomes a supervisor. It connects to the job's store
(`cluster.py`), and `run.py` then has `supervisor.py` start its ranks as child processes, each of which runs `rank.py`.
"""
