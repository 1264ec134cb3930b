"""AutoGluon's image classifier. It pins its own PyTorch, so this runs alone in its own Python."""

import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
from autogluon.multimodal import MultiModalPredictor


def fit(folder: Path, seconds: int) -> float:
    """Returns the accuracy on the test folder, with the preset that AutoGluon advises for a CPU."""
    train, test = (
        pd.DataFrame({"image": str(f), "label": f.parent.name} for f in folder.glob(f"{name}/*/*"))
        for name in ("train", "test")
    )
    # Its usual batch of 128 would give a few hundred images one step an epoch.
    settings = {"env.batch_size": 16, "env.per_gpu_batch_size": 16, "env.num_workers": 0}
    settings |= {"env.num_workers_inference": 0, "optim.lr": 1e-3}
    with tempfile.TemporaryDirectory() as scratch:
        predictor = MultiModalPredictor("label", path=scratch, verbosity=0)
        predictor.fit(train, presets="medium_quality", time_limit=seconds, hyperparameters=settings)
        return float((predictor.predict(test) == test["label"]).mean())


if __name__ == "__main__":
    print(json.dumps(fit(Path(sys.argv[1]), int(sys.argv[2]))))
