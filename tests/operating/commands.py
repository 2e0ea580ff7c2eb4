import io
import json

from django.core.management import call_command


def run(command, *arguments):
    output = io.StringIO()
    call_command(f"reliable_{command}", *arguments, stdout=output)
    return json.loads(output.getvalue()) if "--json" in arguments else output.getvalue()
