"""The loops that bring pods and network objects into line with the parts, and report on the cluster."""
