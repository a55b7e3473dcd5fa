"""Reads an sbatch script: `directives` parses its #SBATCH lines, and `job` makes a job of them."""
