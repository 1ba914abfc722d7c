"""Stands in for one of a raylet's agents, without which it would not run. It ends with the raylet."""

import os
import time

if __name__ == "__main__":
    raylet = os.getppid()
    while os.getppid() == raylet != 1:
        time.sleep(1)
