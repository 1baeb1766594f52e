"""Tuned array functions that know nothing of modules, each beside its plain form."""
