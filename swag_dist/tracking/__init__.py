"""The module that logged MLflow models name as their loader. The rest is in `service/mlflow/`."""
