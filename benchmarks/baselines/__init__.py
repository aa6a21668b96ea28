"""Attention in other libraries, for compare.py.

Each library has a `generate_variants(problem)` that yields the ways in which it can compute it.
"""
