"""The parts of a `Spec`, each for one of its users: the task, the model, the service, `export` and `monitor`."""
