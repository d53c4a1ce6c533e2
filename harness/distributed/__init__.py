"""Starts or joins the ranks, lets them communicate, and ends the job when one of them fails.

`world.py` is what the rest of the harness uses. `launch/` starts the ranks and supervises them, `watchdog/` detects
hangs, and `cpu/` has the communication through shared memory and named pipes.
"""
