"""The search for a training step's plan. What it hands over is in `training_runtime`."""
