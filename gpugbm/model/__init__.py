"""The parts of a trained model, behind `Booster`."""
