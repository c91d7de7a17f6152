"""Runs a command, and prints a line with its seconds and peak resident bytes.

Linux starts a child's peak at its parent's, so the parent must be a small process.
"""

import resource
import subprocess
import sys
import time

if __name__ == "__main__":
    start = time.perf_counter()
    subprocess.run(sys.argv[1:], check=True)
    print(f"\n{time.perf_counter() - start} {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024}")
