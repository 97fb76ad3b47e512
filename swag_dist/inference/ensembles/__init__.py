"""Networks whose predictions are averaged, and how that is done. Nothing here knows a config."""
