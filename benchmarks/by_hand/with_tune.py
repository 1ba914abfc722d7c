"""Ray Tune. Arguments: PRECISION,... SEEDS STEPS [reuse]"""

import os
import sys

import ray
from bare import train
from ray import tune

if __name__ == "__main__":
    best = "reuse" in sys.argv
    ray.init(
        address="local", num_cpus=len(os.sched_getaffinity(0)), include_dashboard=False if best else None
    )
    space = {
        "precision": tune.grid_search(sys.argv[1].split(",")),
        "seed": tune.grid_search(list(range(int(sys.argv[2])))),
        "steps": int(sys.argv[3]),
    }
    tune.Tuner(
        lambda config: train(**config),
        param_space=space,
        tune_config=tune.TuneConfig(reuse_actors=best),
        run_config=tune.RunConfig(storage_path=os.environ["BENCHMARK_OUT"], verbose=0 if best else 2),
    ).fit()
