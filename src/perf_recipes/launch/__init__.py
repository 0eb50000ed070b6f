"""From a recipe to a cluster: Slurm scripts and Kubernetes manifests. Nothing here loads torch."""
