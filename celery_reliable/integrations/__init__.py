"""Every patch, and every use of a private name, of Celery, billiard and kombu.

Importing these modules patches nothing. Higher layers pass in what a patch should call.
`private_names` lists what we rely on, and checks at start-up that it exists.
"""
