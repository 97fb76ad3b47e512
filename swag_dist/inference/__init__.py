"""From a stored posterior to calibrated predictions, and to the results that judge them."""
