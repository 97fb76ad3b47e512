"""`swag_dist.runtime.serve:application`, the `import_path` of a RayService."""

from swag_dist.service.ray.serve import application

__all__ = ["application"]
