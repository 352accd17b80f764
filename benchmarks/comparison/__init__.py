"""Compares modelport with its peers on identical workloads."""
