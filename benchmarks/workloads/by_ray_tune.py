"""python by_ray_tune.py CONFIG: the waiting trials under Ray Tune."""

import json
import os
import sys

import ray
from ray import tune

from waiting_trial import wait

if __name__ == "__main__":
    config = json.loads(sys.argv[1])
    ray.init(address="local", num_cpus=config["workers"], num_gpus=0, include_dashboard=False)
    tune.Tuner(
        lambda values: {"loss": wait(config, values["x"])},
        param_space={"x": tune.grid_search(list(range(config["trials"])))},
        tune_config=tune.TuneConfig(metric="loss", mode="min", reuse_actors=config["reuse_actors"]),
        run_config=tune.RunConfig(storage_path=os.environ["HOME"], verbose=0),
    ).fit()
    ray.shutdown()
