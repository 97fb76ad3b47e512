"""Results for people: figures, the HTML page and the terminal's summary."""
