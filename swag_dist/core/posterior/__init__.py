"""The mathematics of SWAG in plain torch: no I/O and no collectives."""
