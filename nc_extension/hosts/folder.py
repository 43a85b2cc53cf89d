"""Finds the run folder that belongs to some settings."""

from nc_extension.config import Settings
from nc_extension.config.identity import RunIdentity
from nc_extension.hosts.place import locate
from nc_extension.store.run_folder import RunFolder


class LocatedFolder(RunFolder):
    """A run folder that is found from its settings.

    Finding it may mean reading the dataset, which is why this class is not in `store`.
    """

    def __init__(self, settings: Settings, unknown: frozenset[str] = frozenset()) -> None:
        """`unknown` names the settings that nobody gave, which are recorded as null."""
        super().__init__(RunIdentity.of(settings, locate(settings), unknown))
        self.settings = settings
