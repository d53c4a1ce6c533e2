# @package _global_
# One unsharded rank in the calling process, with no workers or watchdog, so that breakpoints work.
engine:
  name: ddp
  sharding: full
  cpu_offload: false
  compile: false
launch:
  nproc: 1
  in_process: true
loader:
  workers: 0
checkpoint:
  asynchronous: false
