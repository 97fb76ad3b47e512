"""The only writer to MLflow. It mirrors what a run's folder holds."""
