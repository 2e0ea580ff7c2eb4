"""Helpers for calls and bodies. None imports a model, so they work before Django is set up."""
