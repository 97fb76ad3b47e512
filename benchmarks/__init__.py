"""Speed, memory and quality. docs/explanation/performance.md and docs/explanation/results.md hold the figures."""
