"""The chief's and the workers' parts in a cluster."""
