"""The module that RayService manifests name as their application. The rest is in `service/ray/`."""
