"""The sbatch templates, and the recipe of a container."""
