"""The loader of a logged model. MLflow imports it by this name, so the model holds no pickle."""

from swag_dist.service.mlflow.pyfunc import PyfuncModel


def _load_pyfunc(path: str) -> PyfuncModel:
    return PyfuncModel(path)
