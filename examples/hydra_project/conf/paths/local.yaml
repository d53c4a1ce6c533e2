runs: runs
