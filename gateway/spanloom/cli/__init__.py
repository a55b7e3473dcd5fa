"""The `spanloom` command. `registry` lists its commands, and the subpackages define them.

So that clients start quickly, a command's module is imported only when the command is named, and the module
imports the gateway, the edge or the simulator only inside the function that needs it.
"""

import click

from spanloom.cli.group import LazyGroup


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="spanloom")
def main() -> None:
    """Run many GPU clusters as one machine. Start with `spanloom up`.

    Exit status: 0 done, 1 refused or failed, 2 bad usage or a bad file.
    """
