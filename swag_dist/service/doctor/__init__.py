"""`swag-dist doctor`: checks a machine or a cluster on the workers that a job would get, and estimates the job."""
