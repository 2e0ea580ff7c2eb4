"""The task classes, their decorator and their options.

Importing them imports no models, so tasks can be defined before Django is set up.
"""
