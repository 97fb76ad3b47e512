"""What held-out predictions fit: temperatures, conformal regions and thresholds for review."""
