"""The only importer of MLflow. It mirrors what a run's folder holds."""
