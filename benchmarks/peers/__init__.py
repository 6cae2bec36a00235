"""The same workloads implemented with other tools, each with its fastest configuration."""
