"""Runs jobs and serves models: the driver, its workers, Ray, MLflow, sweeps and reports."""
