"""What each worker of a job does, under Ray, under torchrun or alone."""
