"""The task classes, and what happens in a caller and in an attempt.

`base`, `decorator` and `options` import no models, so tasks can be defined before Django is set up.
"""
