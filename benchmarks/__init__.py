"""Speed, memory and quality. docs/performance.md and docs/results.md hold the figures."""
